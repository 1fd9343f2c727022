//! Links the Spotweld that is installed under `SPOTWELD_PREFIX`, and has the C compiler check
//! `src/ffi.rs`'s structs and constants against that installation's header.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

#[path = "src/ffi.rs"]
mod ffi;

fn check_layouts(include: &Path) {
    let mut source = String::from("#include <spotweld/spotweld.h>\n");
    for fact in ffi::layout_facts().into_iter().chain(ffi::constant_facts()) {
        source += &format!("_Static_assert({fact}, \"src/ffi.rs expects {fact}\");\n");
    }
    let file = Path::new(&env::var_os("OUT_DIR").unwrap()).join("layouts.c");
    fs::write(&file, source).unwrap();
    let status = Command::new("cc")
        .args(["-std=c11", "-fsyntax-only", "-I"])
        .args([include, &file])
        .status()
        .expect("cc should run, since Rust also links with it");
    assert!(status.success(), "src/ffi.rs does not match spotweld.h");
}

fn main() {
    let prefix =
        PathBuf::from(env::var_os("SPOTWELD_PREFIX").unwrap_or_else(|| "/usr/local".into()));
    let multiarch = format!("lib/{}-linux-gnu", env::consts::ARCH);
    let lib = ["lib", "lib64", &multiarch]
        .iter()
        .filter_map(|folder| prefix.join(folder).canonicalize().ok())
        .find(|folder| folder.join("libspotweld.so").exists())
        .unwrap_or_else(|| panic!("no Spotweld in {prefix:?}: set SPOTWELD_PREFIX to its prefix"));
    let include = prefix.join("include");
    check_layouts(&include);

    println!("cargo:rerun-if-env-changed=SPOTWELD_PREFIX");
    println!(
        "cargo:rerun-if-changed={}",
        include.join("spotweld").display()
    );
    println!("cargo:rustc-link-search=native={}", lib.display());
    println!("cargo:rustc-link-lib=dylib=spotweld");
    println!("cargo:rustc-link-arg=-Wl,-rpath,{}", lib.display());
}

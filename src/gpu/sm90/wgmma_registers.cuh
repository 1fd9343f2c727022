// The lists of accumulator registers that a WGMMA instruction spells out. A thread has N / 2 of
// them. For each N, SPOTWELD_NAMES_N is that list in the asm text, where it follows three other
// operands. SPOTWELD_ACC_N is the matching list of operands, each with the constraint `c`.
#pragma once

#define SPOTWELD_NAMES_8 "%3, %4, %5, %6"
#define SPOTWELD_NAMES_16 SPOTWELD_NAMES_8 ", %7, %8, %9, %10"
#define SPOTWELD_NAMES_24 SPOTWELD_NAMES_16 ", %11, %12, %13, %14"
#define SPOTWELD_NAMES_32 SPOTWELD_NAMES_24 ", %15, %16, %17, %18"
#define SPOTWELD_NAMES_40 SPOTWELD_NAMES_32 ", %19, %20, %21, %22"
#define SPOTWELD_NAMES_48 SPOTWELD_NAMES_40 ", %23, %24, %25, %26"
#define SPOTWELD_NAMES_56 SPOTWELD_NAMES_48 ", %27, %28, %29, %30"
#define SPOTWELD_NAMES_64 SPOTWELD_NAMES_56 ", %31, %32, %33, %34"
#define SPOTWELD_NAMES_72 SPOTWELD_NAMES_64 ", %35, %36, %37, %38"
#define SPOTWELD_NAMES_80 SPOTWELD_NAMES_72 ", %39, %40, %41, %42"
#define SPOTWELD_NAMES_88 SPOTWELD_NAMES_80 ", %43, %44, %45, %46"
#define SPOTWELD_NAMES_96 SPOTWELD_NAMES_88 ", %47, %48, %49, %50"
#define SPOTWELD_NAMES_104 SPOTWELD_NAMES_96 ", %51, %52, %53, %54"
#define SPOTWELD_NAMES_112 SPOTWELD_NAMES_104 ", %55, %56, %57, %58"
#define SPOTWELD_NAMES_120 SPOTWELD_NAMES_112 ", %59, %60, %61, %62"
#define SPOTWELD_NAMES_128 SPOTWELD_NAMES_120 ", %63, %64, %65, %66"
#define SPOTWELD_NAMES_136 SPOTWELD_NAMES_128 ", %67, %68, %69, %70"
#define SPOTWELD_NAMES_144 SPOTWELD_NAMES_136 ", %71, %72, %73, %74"
#define SPOTWELD_NAMES_152 SPOTWELD_NAMES_144 ", %75, %76, %77, %78"
#define SPOTWELD_NAMES_160 SPOTWELD_NAMES_152 ", %79, %80, %81, %82"
#define SPOTWELD_NAMES_168 SPOTWELD_NAMES_160 ", %83, %84, %85, %86"
#define SPOTWELD_NAMES_176 SPOTWELD_NAMES_168 ", %87, %88, %89, %90"
#define SPOTWELD_NAMES_184 SPOTWELD_NAMES_176 ", %91, %92, %93, %94"
#define SPOTWELD_NAMES_192 SPOTWELD_NAMES_184 ", %95, %96, %97, %98"
#define SPOTWELD_NAMES_200 SPOTWELD_NAMES_192 ", %99, %100, %101, %102"
#define SPOTWELD_NAMES_208 SPOTWELD_NAMES_200 ", %103, %104, %105, %106"
#define SPOTWELD_NAMES_216 SPOTWELD_NAMES_208 ", %107, %108, %109, %110"
#define SPOTWELD_NAMES_224 SPOTWELD_NAMES_216 ", %111, %112, %113, %114"
#define SPOTWELD_NAMES_232 SPOTWELD_NAMES_224 ", %115, %116, %117, %118"
#define SPOTWELD_NAMES_240 SPOTWELD_NAMES_232 ", %119, %120, %121, %122"
#define SPOTWELD_NAMES_248 SPOTWELD_NAMES_240 ", %123, %124, %125, %126"
#define SPOTWELD_NAMES_256 SPOTWELD_NAMES_248 ", %127, %128, %129, %130"

#define SPOTWELD_FOUR(c, i) c(acc[i]), c(acc[i + 1]), c(acc[i + 2]), c(acc[i + 3])
#define SPOTWELD_ACC_8(c) SPOTWELD_FOUR(c, 0)
#define SPOTWELD_ACC_16(c) SPOTWELD_ACC_8(c), SPOTWELD_FOUR(c, 4)
#define SPOTWELD_ACC_24(c) SPOTWELD_ACC_16(c), SPOTWELD_FOUR(c, 8)
#define SPOTWELD_ACC_32(c) SPOTWELD_ACC_24(c), SPOTWELD_FOUR(c, 12)
#define SPOTWELD_ACC_40(c) SPOTWELD_ACC_32(c), SPOTWELD_FOUR(c, 16)
#define SPOTWELD_ACC_48(c) SPOTWELD_ACC_40(c), SPOTWELD_FOUR(c, 20)
#define SPOTWELD_ACC_56(c) SPOTWELD_ACC_48(c), SPOTWELD_FOUR(c, 24)
#define SPOTWELD_ACC_64(c) SPOTWELD_ACC_56(c), SPOTWELD_FOUR(c, 28)
#define SPOTWELD_ACC_72(c) SPOTWELD_ACC_64(c), SPOTWELD_FOUR(c, 32)
#define SPOTWELD_ACC_80(c) SPOTWELD_ACC_72(c), SPOTWELD_FOUR(c, 36)
#define SPOTWELD_ACC_88(c) SPOTWELD_ACC_80(c), SPOTWELD_FOUR(c, 40)
#define SPOTWELD_ACC_96(c) SPOTWELD_ACC_88(c), SPOTWELD_FOUR(c, 44)
#define SPOTWELD_ACC_104(c) SPOTWELD_ACC_96(c), SPOTWELD_FOUR(c, 48)
#define SPOTWELD_ACC_112(c) SPOTWELD_ACC_104(c), SPOTWELD_FOUR(c, 52)
#define SPOTWELD_ACC_120(c) SPOTWELD_ACC_112(c), SPOTWELD_FOUR(c, 56)
#define SPOTWELD_ACC_128(c) SPOTWELD_ACC_120(c), SPOTWELD_FOUR(c, 60)
#define SPOTWELD_ACC_136(c) SPOTWELD_ACC_128(c), SPOTWELD_FOUR(c, 64)
#define SPOTWELD_ACC_144(c) SPOTWELD_ACC_136(c), SPOTWELD_FOUR(c, 68)
#define SPOTWELD_ACC_152(c) SPOTWELD_ACC_144(c), SPOTWELD_FOUR(c, 72)
#define SPOTWELD_ACC_160(c) SPOTWELD_ACC_152(c), SPOTWELD_FOUR(c, 76)
#define SPOTWELD_ACC_168(c) SPOTWELD_ACC_160(c), SPOTWELD_FOUR(c, 80)
#define SPOTWELD_ACC_176(c) SPOTWELD_ACC_168(c), SPOTWELD_FOUR(c, 84)
#define SPOTWELD_ACC_184(c) SPOTWELD_ACC_176(c), SPOTWELD_FOUR(c, 88)
#define SPOTWELD_ACC_192(c) SPOTWELD_ACC_184(c), SPOTWELD_FOUR(c, 92)
#define SPOTWELD_ACC_200(c) SPOTWELD_ACC_192(c), SPOTWELD_FOUR(c, 96)
#define SPOTWELD_ACC_208(c) SPOTWELD_ACC_200(c), SPOTWELD_FOUR(c, 100)
#define SPOTWELD_ACC_216(c) SPOTWELD_ACC_208(c), SPOTWELD_FOUR(c, 104)
#define SPOTWELD_ACC_224(c) SPOTWELD_ACC_216(c), SPOTWELD_FOUR(c, 108)
#define SPOTWELD_ACC_232(c) SPOTWELD_ACC_224(c), SPOTWELD_FOUR(c, 112)
#define SPOTWELD_ACC_240(c) SPOTWELD_ACC_232(c), SPOTWELD_FOUR(c, 116)
#define SPOTWELD_ACC_248(c) SPOTWELD_ACC_240(c), SPOTWELD_FOUR(c, 120)
#define SPOTWELD_ACC_256(c) SPOTWELD_ACC_248(c), SPOTWELD_FOUR(c, 124)

/// Applies a macro to every N that WGMMA has.
#define SPOTWELD_FOR_EACH_N(X) \
  X(8);                        \
  X(16);                       \
  X(24);                       \
  X(32);                       \
  X(40);                       \
  X(48);                       \
  X(56);                       \
  X(64);                       \
  X(72);                       \
  X(80);                       \
  X(88);                       \
  X(96);                       \
  X(104);                      \
  X(112);                      \
  X(120);                      \
  X(128);                      \
  X(136);                      \
  X(144);                      \
  X(152);                      \
  X(160);                      \
  X(168);                      \
  X(176);                      \
  X(184);                      \
  X(192);                      \
  X(200);                      \
  X(208);                      \
  X(216);                      \
  X(224);                      \
  X(232);                      \
  X(240);                      \
  X(248);                      \
  X(256)

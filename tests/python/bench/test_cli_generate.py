"""`spotweld generate`, on tiny random models that are saved here, with no network."""

import io
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models

import spotweld
from saved_models import make_tokenizer
from spotweld.__main__ import main
from spotweld._reply import command, printer
from spotweld._reply.printer import Printer

pytestmark = pytest.mark.models

PROMPT, COUNT, POSITIONS = "Weld it", 12, 48
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}: {{ m.content }} {% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


@pytest.fixture
def save(tmp_path):
    def save(kind="llama", chat_template=None, **defaults):
        config = transformers.AutoConfig.for_model(
            kind,
            vocab_size=257,
            hidden_size=128,
            intermediate_size=256,
            num_hidden_layers=2,
            num_attention_heads=4,
            max_position_embeddings=POSITIONS,
            initializer_range=0.2,  # Each token then depends strongly on those before it.
            tie_word_embeddings=False,
            bos_token_id=None,
            eos_token_id=None,
        )
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        model.generation_config.update(**defaults)
        model.save_pretrained(tmp_path)
        make_tokenizer(chat_template=chat_template).save_pretrained(tmp_path)
        return model

    return save


@pytest.fixture
def run(tmp_path, capsys):
    def run(*options, prompt=PROMPT, device="cpu", status=0):
        capsys.readouterr()
        common = ["--max-new-tokens", str(COUNT), "--device", torch.device(device).type]
        assert main(["generate", str(tmp_path), prompt, *common, *options]) == status
        return capsys.readouterr()

    return run


def stock_reply(model, text=PROMPT, count=COUNT, **options):
    tokenizer = make_tokenizer()
    ids = torch.tensor([tokenizer.encode(text)], device=model.device)
    tokens = model.generate(ids, max_new_tokens=count, do_sample=False, **options)
    return tokenizer.decode(tokens[0, ids.shape[1] :], skip_special_tokens=True) + "\n"


def test_the_reply_is_the_stock_models_and_the_rest_goes_to_stderr(save, run, default_device):
    expected = stock_reply(save().to(default_device))
    out, err = run(device=default_device)
    assert out == expected
    rate = r"12 tokens, the first after [\d.]+ s, then [\d.]+ tokens/s; reached --max-new-tokens"
    assert re.fullmatch(f"Spotweld on {default_device.type}: {rate}", err.splitlines()[-1])


def test_compare_runs_the_stock_model_first(save, run, monkeypatch, capsys):
    expected, accelerate, before = stock_reply(save()), spotweld.accelerate, []

    def recorded(model, **options):
        before.extend(capsys.readouterr())
        return accelerate(model, **options)

    monkeypatch.setattr(spotweld, "accelerate", recorded)
    out, err = run("--compare")
    assert before[0] == out == expected
    assert "Stock transformers on cpu: 12 tokens" in before[1]
    stock, ours = map(float, re.findall(r"([\d.]+) tokens/s", before[1] + err))
    speedup = float(re.search(r"Speed-up: ([\d.]+)x\n$", err)[1])
    assert speedup == pytest.approx(ours / stock, rel=0.02, abs=0.006)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ([], f"u: {PROMPT} a:"),
        (["--system", "Be brief"], f"s: Be brief u: {PROMPT} a:"),
        (["--raw"], PROMPT),
    ],
)
def test_the_chat_template_is_applied_unless_the_prompt_is_raw(options, text, save, run):
    expected = stock_reply(save(chat_template=TEMPLATE), text)
    assert run(*options).out == expected


def test_a_dash_reads_the_prompt_from_stdin(save, run, monkeypatch):
    expected = stock_reply(save())
    monkeypatch.setattr("sys.stdin", io.StringIO(PROMPT))
    assert run(prompt="-").out == expected


def test_options_replace_the_models_own_sampling(save, run):
    model = save(do_sample=True, temperature=5.0)
    first, again, other = (run("--seed", seed).out for seed in "112")
    assert first == again != other
    for option in ("--temperature=0", "--top-k=1", "--top-p=0.001", "--min-p=1"):
        assert run(option).out == stock_reply(model), option
    repetitive = stock_reply(model, repetition_penalty=0.2)
    assert (
        run("--temperature=0", "--repetition-penalty=0.2").out == repetitive != stock_reply(model)
    )


def test_a_filter_turns_sampling_on(save, run):
    greedy = stock_reply(save())
    assert run("--top-p=1", "--seed=0").out != greedy


def test_quant_and_dtype_reach_the_model(save, run, monkeypatch):
    save()
    models, accelerate = [], spotweld.accelerate
    monkeypatch.setattr(spotweld, "accelerate", lambda m, **kw: models.append(accelerate(m, **kw)))
    run("--quant", "fp8-row", "--dtype", "bfloat16")
    assert models[0].lm_head.weight.dtype == torch.bfloat16
    assert models[0].model.layers[0].mlp.down_proj.scheme == spotweld.FP8_ROW


def test_a_checkpoint_with_its_cache_off_still_gets_the_fast_loop(save, run, monkeypatch):
    save(use_cache=False)
    models, accelerate = [], spotweld.accelerate
    monkeypatch.setattr(spotweld, "accelerate", lambda m, **kw: models.append(accelerate(m, **kw)))
    run()
    assert "use_cache" not in spotweld.report(models[0]).generate.reason


def test_the_reply_stops_at_the_last_position(save, run):
    expected = stock_reply(save("gpt2"), count=POSITIONS - len(PROMPT))
    out, err = run("--max-new-tokens", "1000")
    assert out == expected
    assert err.endswith(f"reached the model's limit of {POSITIONS} positions\n")


def test_a_reply_of_one_token_has_no_rate(save, run):
    save(eos_token_id=list(range(257)))
    assert re.search(r"Spotweld on cpu: 1 token, after [\d.]+ s\n$", run("--compare").err)


def printed_pieces(tokenizer, prompt, tokens, capsys):
    streamer = Printer(tokenizer)
    streamer.put(torch.tensor([prompt]))
    for token in tokens:
        streamer.put(torch.tensor([token]))
        yield capsys.readouterr().out


def test_a_character_is_printed_as_soon_as_it_is_whole(capsys):
    tokenizer = make_tokenizer()
    tokens = tokenizer.encode("ï点<|endoftext|> a")
    pieces = printed_pieces(tokenizer, tokenizer.encode("é"), tokens, capsys)
    assert list(pieces) == ["", "ï", "", "", "点", "", " ", "a"]


def test_spaces_survive_a_tokenizer_that_strips_the_first(capsys):
    words = Tokenizer(models.WordLevel({"▁a": 0, "\n": 1}, "\n"))
    words.decoder = decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    assert list(printed_pieces(tokenizer, [0], [0, 1, 0], capsys)) == [" a", "\n", " a"]


def test_the_rate_leaves_out_the_prompt(monkeypatch):
    clock = iter([10.0, 13.0, 13.25, 13.5])
    monkeypatch.setattr(printer, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    streamer = Printer(make_tokenizer())
    for tokens in ([[1, 2]], [3], [4], [5]):
        streamer.put(torch.tensor(tokens))
    assert streamer.summary() == "3 tokens, the first after 3.00 s, then 4.0 tokens/s"


@pytest.mark.parametrize(
    ("model", "prompt", "options", "message"),
    [
        ({"kind": "gpt_neox"}, PROMPT, [], "accelerate: .*GPTNeoX"),
        ({}, "", [], "the prompt has no tokens"),
        ({}, "a" * POSITIONS, [], "under 48 tokens, got 48"),
        ({}, PROMPT, ["--system", "Be brief"], "--system needs a chat template"),
        ({"chat_template": "{{ raise_exception('No.') }}"}, PROMPT, [], "refuses this: No."),
    ],
)
def test_it_says_what_is_wrong(model, prompt, options, message, save, run):
    save(**model)
    out, err = run(*options, prompt=prompt, status=2)
    assert out == ""
    assert re.search(message, err.splitlines()[-1])


def test_a_model_that_cannot_be_loaded_gets_one_line(save, run, tmp_path, capsys):
    assert main(["generate", str(tmp_path / "missing"), PROMPT]) == 2
    assert "there is no folder" in capsys.readouterr().err
    line = f"generate: cannot load {re.escape(str(tmp_path))}: .+\n"
    assert re.fullmatch(line, run(status=2).err)
    save()
    (tmp_path / "model.safetensors").write_text("cut short")
    assert re.fullmatch(line, run(status=2).err)


def test_a_missing_gpu_or_package_is_named(run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "PyTorch sees no GPU" in run(device="cuda", status=2).err
    monkeypatch.setattr(command, "find_spec", lambda name: None)
    assert "pip install transformers" in run(status=2).err


@pytest.mark.parametrize(
    ("error", "status"), [(KeyboardInterrupt, 130), (torch.OutOfMemoryError, 2)]
)
def test_an_interrupted_reply_has_no_traceback(error, status, save, run, monkeypatch):
    def fail(streamer, tokens):
        raise error

    save()
    monkeypatch.setattr(Printer, "put", fail)
    assert ("do not fit" in run(status=status).err) == (status == 2)


@pytest.mark.parametrize(
    "option",
    [
        "--max-new-tokens=0",
        "--temperature=nan",
        "--top-k=1.5",
        "--top-p=2",
        "--repetition-penalty=0",
    ],
)
def test_a_bad_number_is_refused_before_loading(option, run, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(option)
    name, value = option.split("=")
    assert re.search(f"{name}: must be .*, got {value}\n", capsys.readouterr().err)


def test_the_command_of_make_demo_runs(save, tmp_path, capsys):
    makefile = (Path(__file__).parents[3] / "Makefile").read_text().replace("\\\n", "")
    _, _, *options = shlex.split(re.search(r"/spotweld (generate .*)", makefile)[1])
    save()
    assert main(["generate", str(tmp_path), *options]) == 0
    assert "Speed-up: " in capsys.readouterr().err

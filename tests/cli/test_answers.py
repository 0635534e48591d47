"""`vkdelegate generate` and `vkdelegate chat`, on a stored file that samples by default."""

import io
import os
import re
import sys

import pytest

import vkdelegate
from scripts.stress import stored
from vkdelegate.api.inspector import Inspector
from vkdelegate.cli import answers, main
from vkdelegate.text.tokenizer import Tokenizer

FILE = str(stored.FOLDER / "v1/chat.pte")
GREEDY = "--temperature", "0"


class Typed(io.BytesIO):
    def isatty(self):
        return True


@pytest.fixture(scope="module")
def model():
    with vkdelegate.load(FILE) as loaded:
        yield loaded


@pytest.fixture
def command(model, monkeypatch, capsys):
    """Gives the status, the output and the notes. The model stays loaded, with its plans."""
    monkeypatch.setattr(model, "close", lambda: None)
    monkeypatch.setattr(
        answers, "load", lambda path, device: model if path == FILE else vkdelegate.load(path)
    )

    def run(name, *words, stdin=b"", file=FILE):
        stream = stdin if isinstance(stdin, Typed) else io.BytesIO(stdin)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(stream))
        return main([name, file, *words]), *capsys.readouterr()

    return run


def answer(model, prompt, count=12, **sampling):
    tokenizer = Tokenizer(model.files)
    tokens = tokenizer.encode(prompt, add_special_tokens=False)
    return "".join(tokenizer.decode(vkdelegate.generate(model, tokens, count, stop=2, **sampling)))


@pytest.mark.parametrize(
    ("words", "stdin", "prompt"),
    [
        (["Hé"], b"ignored", "<s>\nu:Hé</s>\na:"),
        ([], "\ufeffHé\r\nyou\r\n".encode(), "<s>\nu:Hé\nyou</s>\na:"),
        (["-", "--system", "S"], b"Hi\n", "<s>\ns:S</s>\nu:Hi</s>\na:"),
        (["Hi", "--raw"], b"", "<s>Hi"),
    ],
)
def test_only_the_answer_is_printed(command, model, words, stdin, prompt):
    status, output, _ = command("generate", *words, *GREEDY, stdin=stdin)
    assert (status, output) == (0, answer(model, prompt) + "\n")
    assert output.strip()


def test_the_files_settings_apply_and_what_cannot_is_named(command, model):
    _, output, notes = command("generate", "Hi", "--raw", "--seed", "1")
    assert output == answer(model, "<s>Hi", temperature=1, top_k=3, seed=1) + "\n"
    assert output != answer(model, "<s>Hi") + "\n"
    assert "min_length=2 cannot be applied" in notes
    assert "cut short at 12 tokens" in notes
    _, output, notes = command("generate", "Hi", "--raw", "--max-tokens", "15", "--top-k", "1")
    assert output == answer(model, "<s>Hi", 15) + "\n"
    assert "cut short" not in notes


def test_each_piece_is_written_before_the_next_is_computed(command, model, monkeypatch):
    steps_before = []

    class Watched(io.StringIO):
        def flush(self):
            steps_before.append(len(calls))

    monkeypatch.setattr(sys, "stdout", Watched())
    with Inspector(model).watching() as calls:
        assert command("generate", "Hi", *GREEDY)[0] == 0
    assert len(set(steps_before)) > 3


@pytest.mark.parametrize("words", [["generate", "Hi"], ["chat"]])
def test_a_reader_may_leave_in_mid_answer(command, monkeypatch, words):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        status, _, said = command(*words, stdin=b"Hi")
    assert (status, "error" in said) == (141, False)


def test_a_chat_remembers_until_its_context_is_full(command, model):
    options = *GREEDY, "--max-tokens", "3", "--system", "S"
    status, output, notes = command("chat", *options, stdin=b"A\n\nB\r\n" + b"C" * 40)
    first = answer(model, start := "<s>\ns:S</s>\nu:A</s>\na:", 3)
    second = answer(model, f"{start}{first}</s>\nu:B</s>\na:", 3)
    third = answer(model, f"<s>\ns:S</s>\nu:{'C' * 40}</s>\na:", 3)
    assert (status, output) == (0, f"{first}\n{second}\n{third}\n")
    assert notes.count("left out") == notes.count("first 4 messages") == 1


def test_a_long_chat_drops_no_more_turns_than_it_must(command):
    """A question takes 9 tokens and each earlier turn 10, so five of those fit in 64."""
    _, _, notes = command("chat", *GREEDY, "--max-tokens", "1", stdin=b"A\n" * 8)
    assert re.findall(r"first (\d+) messages", notes) == ["2", "4"]


def test_a_typed_turn_that_is_refused_ends_no_chat(command, model):
    lines = b"x" * 70 + b"\nhalf erased \xc3\nA\n"
    status, output, notes = command("chat", *GREEDY, stdin=Typed(lines))
    assert (status, output) == (0, answer(model, "<s>\nu:A</s>\na:") + "\n")
    assert "> " in notes
    assert "no room for an answer" in notes
    assert "not valid UTF-8" in notes
    assert command("chat", stdin=lines)[:2] == (1, "")


def test_a_wrong_setting_is_refused_before_the_first_turn(command):
    status, _, said = command("chat", "--top-p", "2", stdin=Typed(b"A\n"))
    assert (status, said.startswith("error: top_p must be")) == (1, True)


@pytest.mark.parametrize("is_typed", [False, True])
def test_ctrl_c_stops_an_answer_and_leaves_the_cache_right(command, model, monkeypatch, is_typed):
    def interrupted(writer, pieces, shown):
        def one_piece():
            yield next(pieces)
            raise KeyboardInterrupt

        monkeypatch.setattr(answers, "print_answer", print_answer)
        print_answer(writer, one_piece(), shown)

    print_answer = answers.print_answer
    monkeypatch.setattr(answers, "print_answer", interrupted)
    status, output, _ = command("chat", *GREEDY, stdin=(Typed if is_typed else bytes)(b"A\nB\n"))
    first, _, rest = output.partition("\n")
    model.reset_state()
    start = "<s>\nu:A</s>\na:"
    assert first and answer(model, start).startswith(first)
    second = answer(model, f"{start}{first}</s>\nu:B</s>\na:") + "\n"
    assert (status, rest) == ((0, second) if is_typed else (130, ""))


def test_an_answer_cannot_drive_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    answers.print_answer(type("Writer", (), {"notes": []}), ["a\x1b[2J\n", "\t👩‍🔬"], [])
    assert capsys.readouterr().out == "a\\x1b[2J\n\t👩‍🔬\n"


@pytest.mark.parametrize(
    ("words", "stdin", "message"),
    [
        ([], b"caf\xe9", "not valid UTF-8, at byte 4"),
        (["caf\udce9"], b"", "not valid UTF-8"),
        ([""], b"", "The text is empty."),
        ([], b"\xef\xbb\xbf\r\n", "The text is empty."),
        (["Hi", "--system", ""], b"", "A message is empty."),
        (["x" * 70], b"", "no room for an answer in the context of 64"),
        (["Hi", "--top-p", "2"], b"", "top_p must be"),
        (["Hi", "--raw", "--system", "S"], b"", "--system does not go with --raw"),
        (["Hi", "--language", "de"], b"", "reads no sound"),
        (["Hi", "--image", "a.png"], b"", "takes no picture"),
    ],
)
def test_bad_input_is_explained(command, words, stdin, message):
    status, output, said = command("generate", *words, stdin=stdin)
    assert (status, output) == (1, "")
    assert message in said
    assert "bug" not in said


@pytest.mark.parametrize(
    ("name", "message"), [("causal", "carries no tokenizer.json"), ("state", "export_causal_lm")]
)
def test_a_file_without_text_is_explained(command, name, message):
    assert message in command("chat", file=str(stored.FOLDER / f"v1/{name}.pte"))[2]

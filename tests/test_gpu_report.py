"""The report of a GPU run holds every step, however each one ends."""

from bench import gpu_report
from bench.gpu_report import Step


def test_it_carries_on_past_a_failure_and_a_hang(tmp_path):
    codes = [
        "print('a card')",
        "1 / 0",
        "print('half'); import time; time.sleep(99)",
        "print('end')",
    ]
    steps = [Step(f"Step {i}", ["-c", code], 1 if i == 2 else 9) for i, code in enumerate(codes)]
    path = tmp_path / "report.md"
    assert not gpu_report.write_report(path, steps, 30)
    text = path.read_text(encoding="utf-8")
    for part in ("a card", "1: FAILED", "ZeroDivisionError", "2: STOPPED", "half", "3: finished"):
        assert part in text


def test_it_stops_at_once_without_a_card(tmp_path):
    steps = [Step("Card", ["-c", "raise SystemExit('no GPU')"], 1), Step("Tests", ["-c", ""], 1)]
    path = tmp_path / "report.md"
    assert not gpu_report.write_report(path, steps, 60)
    assert "Tests" not in path.read_text(encoding="utf-8")


def test_output_reaches_the_file_while_its_step_runs(tmp_path):
    path = tmp_path / "report.md"
    code = f"print('ear' + 'ly'); assert 'early' in open({str(path)!r}).read()"
    assert gpu_report.write_report(path, [Step("Card", ["-c", code], 1)], 60)

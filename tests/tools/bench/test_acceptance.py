import json

from typer.testing import CliRunner

from dspark.tools.bench import acceptance
from dspark.tools.cli import app
from dspark.tools.commands.bench import acceptance as command
from support.targets import write_tiny_pair


def test_the_report_pools_by_source_and_names_inexact_answers(tmp_path, monkeypatch, capsys):
    target, drafter = write_tiny_pair(tmp_path)
    entries = [{"prompt": "one", "source": "[a]"}, {"prompt": "two"}, {"prompt": "x", "source": "[a]"}]
    (tmp_path / "prompts.json").write_text(json.dumps(entries))
    reference = acceptance._reference

    def spoil_the_third(model, prompt, *limits):
        return reference(model, prompt, *limits) if len(prompt) > 1 else []

    monkeypatch.setattr(acceptance, "_reference", spoil_the_third)
    options = f"--prompts {tmp_path}/prompts.json --target {target} --drafter {drafter} --max-new-tokens 9"
    result = CliRunner().invoke(app, f"bench acceptance {options} --json", catch_exceptions=False)
    report = json.loads(result.stdout)
    counts = {name: (row["prompts"], row["exact"]) for name, row in report["sources"].items()}
    assert counts == {"[a]": (2, 1), "unlabelled": (1, 1)}
    assert (report["inexact_prompts"], report["drafts_per_round"]) == ([3], 5)
    overall = report["overall"]
    assert overall["rounds"] == sum(row["rounds"] for row in report["sources"].values()) > 0
    assert overall["rounds_without_drafts"] == overall["both"]["rounds_without_drafts"] == {}
    assert overall["speed_ratio"] == overall["tokens_per_second"] / overall["plain_tokens_per_second"]
    assert overall["lookup_rounds"] == 0 < overall["both"]["rounds"]
    assert overall["lookup"]["rounds_without_drafts"] == {"no_drafter": overall["lookup"]["rounds"]}
    command._print_report(report)
    table = capsys.readouterr().out
    assert all(part in table for part in ("[a]", "2/3", "inexact answers to prompts [3]"))

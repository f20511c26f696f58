import json
import re
from html.parser import HTMLParser

import msgspec
import pytest

from kvroute.cli import main
from kvroute_harness.measures import RequestResult, Run, Search, Slo, summarize
from kvroute_harness.report.reporter import Reporter
from kvroute_harness.report.saved import SavedRun, read_runs
from kvroute_harness.settings import ReportSettings
from kvroute_protocols.errors import UserError
from tests.compatibility.release import RELEASED

AWKWARD = "<script>[/b]$\\x$\x1b[2J"


def make_run(name, ttft_s=0.25, count=40, slo=None):
    results = [
        RequestResult(
            arrived_at_s=n,
            input_tokens=100,
            first_token_at_s=n + ttft_s,
            ended_at_s=n + ttft_s + 0.125,
            output_tokens=11,
            cached_tokens=40,
            worker=f"{name}{n % 3}",
            error="503" if n % 4 == 0 else "",
        )
        for n in range(count)
    ]
    return Run(summary=summarize(name, results, slo or Slo()), results=results)


def publish(*runs, slo=None, workload=AWKWARD, **settings):
    Reporter(ReportSettings(**settings), slo or Slo()).publish(workload, runs)


def test_the_table_has_a_column_for_each_run_and_only_the_rows_that_apply(capsys):
    publish(make_run(AWKWARD), make_run("slow", 3.0))
    out = capsys.readouterr().out
    rows = {cells[0]: cells[1:] for line in out.splitlines() if (cells := re.split(r"  +", line.strip()))}
    assert rows["<script>[/b]$\\x$?[2J"] == ["slow"]
    assert rows["In SLO"] == ["75.0%", "0.0%"]
    assert rows["TTFT mean, ms"] == ["250", "3,000"]
    assert rows["Per token mean, ms"] == ["12.5", "12.5"]
    assert rows["Errors"] == ["10 (503: 10)"] * 2
    assert rows["Requests per worker"] == ["13 to 14"] * 2
    assert "Capacity" not in out
    publish(make_run("edited", float("nan")))
    assert "nan" in capsys.readouterr().out


def test_saved_and_printed_runs_can_be_compared_later(tmp_path, capsys):
    saved, printed, strict = tmp_path / "saved", tmp_path / "printed", Slo(slo_ttft_ms=100)
    first, second = make_run("first"), make_run("second", slo=strict)
    publish(first, save=str(saved), json=True)
    printed.write_text(capsys.readouterr().out.replace("\n", "\r\n\r\n"), "utf-8-sig")
    publish(second, save=str(saved), slo=strict)
    assert read_runs(str(saved)) == [SavedRun(first, AWKWARD, Slo()), SavedRun(second, AWKWARD, strict)]
    capsys.readouterr()

    publish(make_run("third"), workload="other", json=True, compare=(str(printed), str(saved)))
    out, err = capsys.readouterr()
    lines = [json.loads(line) for line in out.splitlines()]
    assert [(line["policy"], line["in_slo"]) for line in lines] == [
        ("first", 0.75),
        ("first", 0.75),
        ("second", 0),
        ("third", 0.75),
    ]
    assert all(line["format_version"] == 2 and "results" not in line for line in lines)
    assert "second: Its share in SLO was judged by a first token within 100 ms" in err
    assert err.count("It ran another workload") == 3


def test_runs_are_saved_though_the_last_line_is_unfinished_or_the_output_is_closed(tmp_path, monkeypatch):
    def closed(*_):
        raise BrokenPipeError

    path = tmp_path / "runs"
    publish(make_run("first"), save=str(path))
    path.write_text(path.read_text().rstrip())
    publish(make_run("second"), save=str(path))
    monkeypatch.setattr("kvroute_harness.report.reporter.print_table", closed)
    with pytest.raises(BrokenPipeError):
        publish(make_run("third"), save=str(path))
    assert [saved.run.summary.policy for saved in read_runs(str(path))] == ["first", "second", "third"]


def test_the_page_needs_nothing_else_and_keeps_names_as_text(tmp_path):
    class Page(HTMLParser):
        tags, links, text = [], [], ""

        def handle_starttag(self, tag, attributes):
            self.tags.append(tag)
            self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

        def handle_data(self, data):
            self.text += data

    path, run = tmp_path / "report.html", make_run(AWKWARD)
    run.summary.capacity, run.summary.workers_needed = 2.5, 7
    run.summary.warnings = ["<img src=x>"]
    publish(make_run("empty", count=0), report=str(path))
    assert "<svg" not in path.read_text()
    publish(run, make_run("failed", count=1), report=str(path))
    page = Page()
    page.feed(path.read_text())
    assert page.tags.count("svg") == 8 and not {"script", "img", "link"} & set(page.tags)
    assert all(link.startswith("#") for link in page.links)
    assert AWKWARD in page.text and "<img src=x>" in page.text and "75.0%" in page.text


def with_figures(name, **figures):
    run = make_run(name)
    run.summary = msgspec.structs.replace(run.summary, **figures)
    return run


@pytest.mark.parametrize(
    ("figures", "opening"),
    [
        ([{}], "a finished 30 of 40 requests, with 75.0% in SLO."),
        (
            [{"capacity": 2}, {"capacity": 3}],
            "b wins: it carries a speed-up of 3, against 2 for a (1.50 times).",
        ),
        ([{"workers_needed": 4}, {"workers_needed": 5}], "a wins: it needs 4 workers, against 5 for b"),
        (
            [{"in_slo": 0.9}, {"ttft_mean_ms": 10}],
            "a wins: it has 90.0% of its requests in SLO, against 75.0%",
        ),
        # The third is quickest only because it dropped most of its requests.
        (
            [{}, {"ttft_mean_ms": 125}, {"ttft_mean_ms": 1, "requests_per_s": 0.1}],
            "b wins: its mean time to the first token is 125 ms, against 250 for a (50% less).",
        ),
        ([{}, {"ttft_mean_ms": 245}], "No run wins: b and a are within 5%"),
        (
            [{"work": {"--concurrency": "3"}}, {"work": {"--concurrency": "9"}, "in_slo": 1}],
            "No winner is named, because the runs differ in --concurrency (3 for a, 9 for b).",
        ),
        ([{}, {"errors": {"503": 40}}], "Only a finished any request."),
        (
            [
                {"requests_per_s": 10, "in_slo": 0.379},
                {"requests_per_s": 10, "in_slo": 0.349},
                {"requests_per_s": 9.3, "in_slo": 0.773},
            ],
            "No run wins outright: c has 77.3% of its requests in SLO, against 37.9% for a, "
            "but finishes 7% fewer",
        ),
        (
            [{"errors": {}}, {"errors": {}, "in_slo": 0.9}, {"requests_per_s": 99}],
            "c failed 10 of 40 requests (25%). Of a and b, b wins: it has 90.0%",
        ),
        ([{"workers_needed": 1}], "a needs 1 worker."),
        (
            [{"workers_needed": 4}, {"workers_needed": 4, "in_slo": 1}],
            "a needs 4 workers. b needs 4 workers. No run wins",
        ),
        (
            [
                {"workers_needed": 4},
                {
                    "workers_needed": 5,
                    "search": Search(question="workers", goal=0.9, fewer_in_slo=0.89, fewer_noise=0.02),
                },
            ],
            "a needs 4 workers. b needs 5 workers. No run wins: a and b are level, or within the noise.",
        ),
        (
            [{"workers_needed": 4}, {"workers_needed": 5, "errors": {}}],
            "a needs 4 workers. b needs 5 workers. "
            "No winner is named, because a failed 10 of 40 requests (25%).",
        ),
    ],
)
def test_the_page_opens_with_who_won_and_by_how_much(tmp_path, capsys, figures, opening):
    runs = [with_figures(name, **each) for name, each in zip("abc", figures, strict=False)]
    for run in runs:
        run.results = []
    publish(*runs, report=str(tmp_path / "page"))
    assert re.search("</h1>\n<p[^>]*>([^<]*)", (tmp_path / "page").read_text())[1].startswith(opening)
    assert capsys.readouterr().out.splitlines()[0 if runs[-1].summary.search else -1].startswith(opening)


def conclusion_of(capsys, flags):
    assert main(["simulate", *flags.split()]) == 0
    return capsys.readouterr().out.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "difference"),
    [
        ("--speedup 2", "--speedup (1 for latency (run 1), 2 for latency (run 2))"),
        ("--agents 2", "--agents (none for latency (run 1), 2 for latency (run 2))"),
        ("--slo-ttft-ms 50", "--slo-ttft-ms (2000 for latency (run 1), 50 for latency (run 2))"),
    ],
)
def test_no_winner_is_named_among_runs_of_other_settings(tmp_path, capsys, flags, difference):
    conclusion_of(capsys, f"chat:requests=8 --save {tmp_path}/runs")
    conclusion = conclusion_of(capsys, f"chat:requests=8 --compare {tmp_path}/runs {flags}")
    assert conclusion == f"No winner is named, because the runs differ in {difference}."


def test_a_trace_is_known_by_its_content_and_runs_of_one_policy_get_distinct_names(tmp_path, capsys):
    def run(name, tokens, flags):
        line = {"timestamp": 0, "input_length": tokens, "output_length": 2}
        (tmp_path / name).write_text(f"{json.dumps(line)}\n" * 8)
        return conclusion_of(capsys, f"{tmp_path / name} {flags} {tmp_path}/runs")

    run("trace", 8000, "--workers 1 --save")
    assert (
        run("trace", 100, "--compare")
        == "No winner is named, because the runs differ in the contents of trace."
    )
    assert re.match(
        r"latency \(8 workers\) wins: .* for latency \(1 worker\)", run("copy", 8000, "--compare")
    )


def test_no_winner_is_named_against_a_run_whose_settings_were_not_kept(capsys):
    workload = "chat:requests=32,prefix=256,input=64,turns=4,output=12,pause=0.2"
    conclusion = conclusion_of(capsys, f"{workload} --compare {RELEASED}/saved_runs.jsonl")
    assert conclusion.startswith("No winner is named, because live was saved by an earlier release")


@pytest.mark.parametrize("ceiling", [None, 0.5])
def test_a_plot_promises_a_line_for_the_ceiling_only_if_it_has_one(tmp_path, ceiling):
    run = with_figures("a", hit_rate_ceiling=ceiling)
    run.results = []
    publish(run, report=str(tmp_path / "page"))
    page = (tmp_path / "page").read_text()
    assert ("marks the ceiling" in page) == ("LineCollection" in page) == bool(ceiling)


def test_the_page_says_how_each_run_was_made(tmp_path):
    runs, page = str(tmp_path / "runs"), tmp_path / "page"
    publish(with_figures("live", pace="3 at a time", setup="on a server"), save=runs)
    main(["simulate", "chat:requests=8", "--workers", "2", "--compare", runs, "--report", str(page)])
    assert "live was measured 3 at a time on a server." in page.read_text()
    simulated = "latency was simulated at a speed-up of 1 on 2 workers of 1,048,576 tokens (timing: mock)."
    assert simulated in page.read_text()


@pytest.mark.parametrize("flag", ["report", "save"])
def test_other_files_are_never_written_to(tmp_path, flag):
    trace = tmp_path / "trace.jsonl"
    trace.write_text('{"timestamp": 0}\n')
    for path in (trace, tmp_path, tmp_path / "missing" / "file", trace / "file"):
        with pytest.raises(UserError, match=f"--{flag}"):
            Reporter(ReportSettings(**{flag: str(path)}), Slo())
    assert trace.read_text() == '{"timestamp": 0}\n'


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"format_version": 3}', "runs, line 1: .*Upgrade"),
        ('{"timestamp": 0}', "runs, line 1: .*`format_version`"),
        ("", "runs has no runs"),
    ],
)
def test_a_file_that_is_not_runs_of_this_version_is_refused(tmp_path, line, message):
    (tmp_path / "runs").write_text(line)
    with pytest.raises(UserError, match=message):
        Reporter(ReportSettings(compare=(str(tmp_path / "runs"),)), Slo())

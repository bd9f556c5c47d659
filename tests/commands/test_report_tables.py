"""Tables for papers and scores by subgroup, from one small data set."""

import csv
import json
import random
import shutil
import statistics
import subprocess
from html import unescape

import numpy as np
import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

from medvlfm import score
from medvlfm.commands.prepare import prepare
from medvlfm.commands.report.significance import Cell, supported_winners
from medvlfm.commands.report.table_formats import markdown_text
from medvlfm.config.load import load_recipe
from medvlfm.data.shards.shard_set import open_split
from medvlfm.distributed.process_group import Ranks
from medvlfm.evaluation.bootstrap import Measure, replicates
from medvlfm.evaluation.breakdown import append_breakdown
from medvlfm.evaluation.evaluator import Evaluator
from medvlfm.evaluation.pairs import Pairs
from medvlfm.evaluation.stored_pairs import write_pairs
from medvlfm.evaluation.subgroups import score_subgroups, subgroups_of
from medvlfm.metrics.scorer import mean_of
from medvlfm.runs.run import Run
from tests.commands.test_report import HOSTILE, QUIET
from tests.support import image_bytes

MARKUP = '=1+1 <b>a|b *c* _d_ [e](f) `g` $x^2$ \\input{h} 5% & #1 ~ "é中" --'
SITES = ["North", " north ", "South  Wing", "", "NORTH", "North", "=a/b/<i>"]
WORDS = ["left", "right", "cyst", "mass", "lobe", "clear", "small", "large", "rib", "heart"]


def write_table(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("sites"), random.Random(0)
    rows = [("ID", "Caption", "Split", "Study", "Site Name", "View")]
    for at in range(28):
        caption = " ".join(rng.sample(WORDS, 6))
        for view in ["PA", "lateral"][: 1 + (at == 0)]:
            (folder / f"i{at}{view}.jpg").write_bytes(image_bytes(2 * at + len(view) % 2))
            rows.append((f"i{at}{view}", caption, "test", f"s{at}", SITES[at % 7], view))
    write_table(folder / "table.csv", [rows[0], *reversed(rows[1:])])
    return folder


@pytest.fixture(scope="module")
def kept(source, tmp_path_factory):
    prepare(source, shards := tmp_path_factory.mktemp("kept"), keep=["site_name", "view"])
    return shards


def scored_run(folder, shards, wrong_words, *overrides, protocol="plain", step=8, leave_out=None):
    """A run's records, with captions that have some of their six words wrong."""
    run, recipe = Run(folder), load_recipe("demo", overrides)
    (place := run.evaluations_path / f"test-{step}").mkdir(parents=True)
    run.record(recipe, "data")
    run.log_path.touch()
    run.write_status("finished", step=9, best={"step": 8})
    split, rng = open_split(str(shards), "test"), random.Random(recipe.seed)
    samples = [split[at] for at in range(len(split)) if at != leave_out]
    cuts = [wrong_words + rng.randrange(2) for _ in samples]
    captions = [" ".join(s.targets[0].split()[n:] + ["x"] * n) for s, n in zip(samples, cuts, strict=True)]
    pairs = Pairs.of(samples, [HOSTILE, *captions[1:]])
    scores = Evaluator(["rouge1", "bleu1", "bleu4", "cider"], Ranks(), protocol).score(pairs)
    write_pairs(place / "samples.json", split, pairs, step=step)
    append_breakdown(place, scores, score_subgroups(scores, subgroups_of(samples, ["site name"])))
    context = {"split": "test", "step": step, "decode": {}, "left_out": len(split) - len(samples)}
    (place / "scores.jsonl").write_text(json.dumps(context | scores.summary()))
    return scores.metrics


@pytest.fixture(scope="module")
def sweep(kept, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    good = [scored_run(folder / f"deep/good{n}", kept, 0, f"seed={n}", "train.lr=0.5") for n in range(3)]
    scored_run(folder / MARKUP, kept, 3, "train.lr=0.25", "runtime.workers=3")
    scored_run(folder / "other", kept, 0, protocol="imageclef2024")
    return folder, [metrics["rouge1"] for metrics in good]


def csv_report(medvlfm, folder, tmp_path):
    assert not medvlfm("report", folder, "--out", tmp_path / "table.csv").failed
    return list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))


def test_seeds_are_averaged_settings_label_and_protocols_stay_apart(medvlfm, sweep, tmp_path):
    csv_report(medvlfm, sweep[0], tmp_path)  # The next replaces it.
    poor, good, other = csv_report(medvlfm, sweep[0], tmp_path)
    assert [(row["Table"], row["Label"], row["Seeds"]) for row in (poor, good, other)] == [
        ("1", "train.lr=0.25", "1"),
        ("1", "train.lr=0.5", "3"),
        ("2", "other", "1"),
    ]
    assert float(good["rouge1"]) == pytest.approx(statistics.mean(sweep[1]))
    assert float(good["rouge1_sd"]) == pytest.approx(statistics.stdev(sweep[1]))
    assert "rouge1" in good["Best in"]
    assert (poor["Best in"], poor["rouge1_sd"], poor["Runs"]) == ("", "", f"'{MARKUP}")
    assert "not a report" in medvlfm("report", sweep[0], "--out", write_table(tmp_path / "my.csv", ["a"])).err


def test_copies_checkpoints_and_other_samples_are_no_seeds(medvlfm, kept, tmp_path):
    runs = tmp_path / "runs"
    for name, seed in (("a", 1), ("b", 2), ("copy", 1)):
        scored_run(runs / name, kept, 1, f"seed={seed}")
    scored_run(runs / "a", kept, 1, "seed=1", step=9)
    for at in (1, 2):
        scored_run(runs / f"without{at}", kept, 1, f"seed={at}", leave_out=at)
    rows = csv_report(medvlfm, runs, tmp_path)
    assert [(row["Table"], row["Label"], row["Runs"], row["Best in"]) for row in rows] == [
        ("1", "step=best", "a; b", ""),
        ("1", "step=best, run=copy", "copy", ""),
        ("1", "step=9", "a", ""),
        ("2", "without1", "without1", ""),
        ("3", "without2", "without2", ""),
    ]


def test_labels_and_captions_of_one_split_share_no_table(medvlfm, kept, tmp_path):
    for name in ("captions", "labels"):
        scored_run(tmp_path / "runs" / name, kept, 1)
    (path,) = tmp_path.glob("runs/labels/evaluations/*/samples.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"are_labels": True}))
    rows = csv_report(medvlfm, tmp_path / "runs", tmp_path)
    assert [(row["Table"], row["Runs"]) for row in rows] == [("1", "captions"), ("2", "labels")]
    assert not medvlfm("report", tmp_path / "runs", "--out", tmp_path / "report.html").failed


@pytest.mark.parametrize(("seeds", "seed_noise"), [(1, 0), (3, 0.5)])
def test_equal_systems_are_rarely_told_apart(seeds, seed_noise):
    rng, marked, trials = np.random.default_rng(0), 0, 60
    for _ in range(trials):
        values = rng.normal(size=(6, 2, seeds, 40)) + seed_noise * rng.normal(size=(6, 2, seeds, 1))
        tables = {at: np.stack([values[at].mean(0), np.ones(40)], 1) for at in np.ndindex(6, 2)}
        resampled = replicates({at: Measure(table, mean_of(0)) for at, table in tables.items()})
        columns = {m: [Cell(values[m, row].mean(1), resampled[m, row]) for row in (0, 1)] for m in range(6)}
        marked += bool(supported_winners(columns))
    assert marked / trials < 0.15  # Six tests at 5% would give 26%.


def test_markdown_keeps_markup_as_text(medvlfm, sweep, tmp_path):
    parser = MarkdownIt().enable(["table", "strikethrough"])
    for text in (MARKUP, HOSTILE, "a_b ~~c~~ &amp; www.a.org"):
        html = parser.renderInline(markdown_text(text))
        assert "<" not in html
        assert unescape(html) == text
    medvlfm("report", sweep[0] / MARKUP, "--out", tmp_path / "one.md")
    assert f"<td>{MARKUP}</td>" in unescape(parser.render((tmp_path / "one.md").read_text()))
    medvlfm("report", sweep[0], "--out", tmp_path / "all.md")
    mean, sd = statistics.mean(sweep[1]), statistics.stdev(sweep[1])
    assert f"<strong>{mean:.3f}</strong> ± {sd:.3f}" in parser.render((tmp_path / "all.md").read_text())


@pytest.mark.process
@pytest.mark.skipif(shutil.which("pdflatex") is None, reason="needs pdflatex")
def test_the_tex_tables_compile_without_packages_and_fit_the_page(medvlfm, sweep, tmp_path):
    medvlfm("report", sweep[0], "--out", tmp_path / "all.tex")
    medvlfm("report", sweep[0] / MARKUP, "--out", tmp_path / "one.tex")
    paper = r"\documentclass{article}\begin{document}\input{all}\input{one}\end{document}"
    (tmp_path / "paper.tex").write_text(paper)
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "paper"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "Overfull" not in done.stdout


@pytest.mark.skipif(shutil.which("chromium") is None, reason="needs Chromium")
def test_captions_side_by_side_can_be_searched_and_sorted_and_need_no_script(medvlfm, sweep, tmp_path):
    out = tmp_path / "report.html"
    assert not medvlfm("report", sweep[0] / "deep/good0", sweep[0] / MARKUP, "--out", out).failed
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        for width, scripts in ((360, False), (1400, True), (360, True)):
            size = {"width": width, "height": 800}
            page = browser.new_page(viewport=size, offline=True, java_script_enabled=scripts)
            page.goto(out.as_uri())
            rows = page.locator(".captions tbody tr:visible")
            assert (rows.count(), page.locator("search").is_visible()) == (28, scripts)
            assert page.inner_text(".captions").count(HOSTILE) == 2
            assert SITES[-1] in page.inner_text(".subgroups")
            if scripts:
                assert page.evaluate("document.documentElement.scrollWidth") <= width
                for descending in (False, True):
                    page.locator(".captions thead button").nth(2).press("Enter")
                    values = list(map(float, rows.locator("td:nth-child(3) small").all_inner_texts()))
                    assert values == sorted(values, reverse=descending)
                page.fill("search input", "<SCRIPT> onerror")
                assert (rows.count(), page.inner_text("output")) == (1, "1 of 28 rows")


def test_a_subgroup_scores_as_it_would_alone(medvlfm, retriever, kept, tmp_path):
    run = shutil.copytree(retriever, tmp_path / "run", ignore=shutil.ignore_patterns("evaluations"))
    command = "evaluate", run, "--data", kept, "--split=test", "--metrics=rouge1,bleu1,cider"
    assert "There is only site_name, view" in medvlfm(*command, "--by=sex").err
    assert not (run / "evaluations").exists()
    result = json.loads(medvlfm(*command, "--by=Site Name", "--by=view", "--json").out)
    sites, views = result["by"].values()
    assert [(own["value"], own["samples"]) for own in (*sites, *views)] == [
        *[(SITES[-1], 4), ("North", 16), ("South Wing", 4), ("", 4)],
        *[("lateral + PA", 1), ("PA", 27)],
    ]
    assert all(
        low <= own["metrics"]["cider"] <= high for own in sites for low, high in [own["intervals"]["cider"]]
    )
    assert sum(own["metrics"]["cider"] * own["samples"] for own in sites) == pytest.approx(
        28 * result["metrics"]["cider"]
    )
    assert not medvlfm("export", run, "--out", tmp_path / "export", "--include-training-data").failed
    shared = [*(tmp_path / "export").iterdir(), *run.glob("evaluations/*/scores.jsonl")]
    assert not any(b"South" in path.read_bytes() for path in shared if path.is_file())


def test_score_takes_the_column_from_the_references(medvlfm, tmp_path):
    rng = random.Random(0)
    said, true = ([" ".join(rng.choices(WORDS, k=5)) for _ in range(12)] for _ in range(2))
    ours = write_table(tmp_path / "ours.csv", [("ID", "Caption"), *enumerate(said)])
    rows = [(at, text, "Ff M"[at % 4]) for at, text in enumerate(true)]
    theirs = write_table(tmp_path / "true.csv", [("ID", "Caption", "Sex"), *rows])
    command = "score", ours, theirs, "--metrics=rouge1,bleu2", "--against", theirs
    women = json.loads(medvlfm(*command, "--by=sex", "--json").out)["by"]["sex"][0]
    alone = score(*([t for at, t in enumerate(side) if at % 4 < 2] for side in (said, true)), "rouge1,bleu2")
    assert (women["metrics"], women["intervals"]) == (alone["metrics"], alone["intervals"])
    assert women["against"]["metrics"]["rouge1"]["difference"] == pytest.approx(
        alone["metrics"]["rouge1"] - 1
    )
    assert "(not stated): 3 samples" in medvlfm(*command, "--by=sex").out
    assert "--by age: there is no such column" in medvlfm(*command, "--by=age").err


@pytest.mark.parametrize(
    ("name", "cause"), [("sex", "no such column"), ("Patient ID", "identifies patients")]
)
def test_a_column_that_cannot_be_kept_is_refused(medvlfm, source, tmp_path, name, cause):
    outcome = medvlfm("prepare", source, "--out", tmp_path / "shards", "--keep", name)
    assert outcome.failed
    assert cause in outcome.err


@pytest.mark.parametrize(("seen_by_poor", "marked"), [(0, False), (5, True)])
def test_no_run_is_best_by_samples_that_only_it_trained_on(medvlfm, kept, tmp_path, seen_by_poor, marked):
    for name, wrong_words, seen in (("good", 0, 5), ("poor", 3, seen_by_poor)):
        scored_run(folder := tmp_path / "runs" / name, kept, wrong_words, f"train.epochs={1 + wrong_words}")
        (scores,) = folder.glob("evaluations/*/scores.jsonl")
        scores.write_text(json.dumps(json.loads(scores.read_text()) | {"trained_on": seen}))
    good, _ = csv_report(medvlfm, tmp_path / "runs", tmp_path)
    assert bool(good["Best in"]) == marked

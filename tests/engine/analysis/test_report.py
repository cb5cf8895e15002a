"""The report and `engine view`, in Chromium."""

import asyncio
import http.client
import json
import re
import shutil
import signal
import threading
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from urllib.parse import quote, urlsplit

import pytest
from playwright.async_api import async_playwright, expect

from benchmarks_perf.featurebench_tasks import STUB, edit, task, write_files
from checkers import Arena, FeatureBench, IFEval, Judge, RewardBench2Gen, RewardBenchGen
from engine import Completion, Engine, RunStopped, compare
from engine.analysis import report, search
from engine.analysis.server import ReportServer
from engine.cli.main import main
from engine.datasets import nesting
from tests.support import ROOT, need, pairs, read_jsonl, start_engine, write_jsonl
from tests.support.docker import image
from tests.support.judging import judge
from tests.support.provider import longer_wins, user_text

HOSTILE = '</script><img src=x onerror="document.title=1">$data'
LONG_REPLY = "A_word_without_any_break" * 200 + "\nAnd many more words.\n" * 400

expect.set_options(timeout=20_000)

FIRST_FAULT = """() => {
  const luminance = (colour) => {
    const linear = (c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4);
    const [r, g, b] = colour.match(/[\\d.]+/g).map((c) => linear(c / 255));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (element) => {
    const colour = getComputedStyle(element).backgroundColor;
    return colour.startsWith("rgba") ? behind(element.parentElement) : colour;
  };
  for (const element of document.querySelectorAll("body *")) {
    const hasText = [...element.childNodes].some((node) => node.data?.trim());
    if (!hasText || !element.checkVisibility()) continue;
    const style = getComputedStyle(element), box = element.getBoundingClientRect();
    const ink = luminance(element instanceof SVGElement ? style.fill : style.color);
    const ratio = ink / luminance(behind(element)), text = element.textContent.slice(0, 60);
    if (Math.max(ratio, 1 / ratio) < 4.5) return `faint: ${text}`;
    if (parseFloat(style.fontSize) < 12) return `small: ${text}`;
    const isScrolled = innerWidth > 736 && element.closest(".many");
    if (!isScrolled && (box.left < 0 || box.right > innerWidth)) return `off the screen: ${text}`;
    for (const node of element.childNodes) {
      for (const word of node.data?.matchAll(/(?<![^ ])[a-z]{2,12}(?![^ ])/g) ?? []) {
        const range = new Range();
        range.setStart(node, word.index);
        range.setEnd(node, word.index + word[0].length);
        if (range.getClientRects().length > 1) return `broken word: ${word} in ${text}`;
      }
    }
  }
  return null;
}"""


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def browser(anyio_backend):
    chromium = need(shutil.which("chromium"), "Chromium is not installed")
    async with async_playwright() as playwright:
        # The browser can resolve no name, so its own background requests go nowhere.
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield await playwright.chromium.launch(
            executable_path=chromium, args=[rules, "--no-proxy-server"]
        )


@pytest.fixture
async def page(browser):
    """No test may leave an error in the console, or have the page load from anywhere else."""
    page, faults, requests = await browser.new_page(), [], []
    page.set_default_timeout(20_000)
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("console", lambda said: "ERR_CONNECTION" in said.text or faults.append(said.text))
    page.on("request", lambda request: requests.append(request.url))
    yield page
    await page.close()
    assert faults == []
    assert len({urlsplit(url)[:2] for url in requests}) == 1


async def open_report(page, *runs):
    assert main(["report", *runs]) == 0
    await page.goto(Path("report.html").resolve().as_uri())
    await expect(page.locator("#count")).to_contain_text("items")


async def open_item(page, name):
    await page.get_by_role("link", name=name, exact=True).click()
    await expect(page.locator("#item-name")).to_have_text(name)
    return await page.locator("#item").text_content()


async def assert_readable(page, width=390):
    await page.set_viewport_size({"width": width, "height": 800})
    for scheme in ("dark", "light"):
        await page.emulate_media(color_scheme=scheme)
        await page.evaluate("dispatchEvent(new Event('resize'))")
        assert await page.evaluate(FIRST_FAULT) is None


@contextmanager
def viewing(*runs):
    with ReportServer([Path(run) for run in runs], 0) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.url
        finally:
            server.shutdown()


def misses(count):
    """A judge that is wrong on the first `count` questions that are odd."""

    def respond(body):
        number, right = int(re.search(r"Question (\d+)", user_text(body))[1]), longer_wins(body)
        is_wrong = number % 2 and number < 2 * count
        return LONG_REPLY + right.translate(str.maketrans("AB", "BA")) if is_wrong else right

    return respond


async def record_judges(provider, judges, count=60, **options):
    rows = [{**row, "subset": ("easy", HOSTILE)[row["id"] % 2]} for row in pairs(count)]
    for name, (wrong, price) in judges.items():
        provider.respond = misses(wrong)
        await judge(provider, rows, f"openai/{name}", name, price=(price, price), **options)


async def test_the_questions_are_answered_and_lead_to_the_items(page, provider):
    await record_judges(provider, {"poor": (20, 5), "cheap": (3, 1), "best": (2, 9)}, orders="all")
    await open_report(page, "poor", "cheap", "best")
    ranked = await page.locator("#best tbody th").all_inner_texts()
    assert ranked == ["1. openai/best", "2. openai/cheap", "3. openai/poor"]
    best = await page.inner_text("#best")
    assert "its lead over openai/cheap could be chance" in best
    gap = compare("best", "cheap", "poor")[1].difference
    assert f"30.0 points ({-100 * gap.high:.1f} to {-100 * gap.low:.1f}): real" in best
    assert "cheapest first: openai/cheap, openai/best." in await page.inner_text("#money")
    assert sorted(await page.locator(".chart .name").all_text_contents()) == ranked
    longest = page.locator("#bias details:has-text('poor') tr:has-text('picks_longest')")
    assert re.search(r"66\.7 .*\s100\.0\s", await longest.inner_text())

    weakest = page.locator("#weak tbody tr").first
    await expect(weakest.locator("th")).to_have_text(HOSTILE)
    await weakest.locator("td a").nth(1).click()
    await expect(page.locator("#count")).to_have_text("3 of 60 items.")
    await page.reload()
    await expect(page.locator("#count")).to_have_text("3 of 60 items.")
    await page.select_option("[name=outcome]", "")
    await page.select_option("[name=disagreement]", "runs")
    await expect(page.locator("#count")).to_have_text("18 of 60 items.")
    await page.fill("[name=text]", "QUESTION 5?")
    await expect(page.locator("#count")).to_have_text("1 of 60 items.")
    await assert_readable(page)

    text = await open_item(page, f"{HOSTILE}/5")
    assert text.count(LONG_REPLY) == 4
    assert text.count("A = answer 2, B = answer 1") == 3
    assert "answer 1 (right) A full answer." in text
    assert next(user_text(b) for b in provider.bodies if "Question 5?" in user_text(b)) in text
    await assert_readable(page)
    assert (await page.title(), await page.locator("img").count()) == ("Evaluation report", 0)


async def test_thirty_runs_are_readable_at_every_width(page, provider):
    names = [f"a-laboratory/judge-of-a-long-name-instruct-2026-{n}" for n in range(30)]
    await record_judges(provider, {m: (n % 3, n**2 / 20) for n, m in enumerate(names)}, count=6)
    await open_report(page, "a-laboratory")
    await expect(page.locator(".chart")).to_contain_text("log scale")
    await expect(page.locator(".chart")).to_contain_text("free")
    for width in (390, 768, 960, 1280, 1920):
        await assert_readable(page, width)
        labels = await page.locator(".chart .name").evaluate_all(
            "names => names.map(n => [n.getBBox().y, n.getBBox().height, n.textContent])"
        )
        assert {text.partition("openai/")[2] for *_, text in labels} == set(names)
        assert all(a[0] + a[1] <= b[0] for a, b in pairwise(labels))
    await page.set_viewport_size({"width": 1280, "height": 800})
    twelfth = await page.locator("#weak tbody td").nth(11).bounding_box()
    assert twelfth["x"] + twelfth["width"] < 1280
    await page.locator("#weak tbody td").last.scroll_into_view_if_needed()
    await expect(page.locator("#weak tbody th").last).to_be_in_viewport(ratio=0.9)


async def test_the_keyboard_reaches_an_item_and_goes_on_from_inside_it(page, provider):
    await record_judges(provider, {"run": (3, 1)}, count=30)
    await open_report(page, "run")
    await page.focus("[name=text]")
    for key in ("Tab", "Enter"):
        await page.keyboard.press(key)
    await expect(page.locator("#item-name")).to_have_text("easy/0")
    await page.locator("#item summary").first.focus()
    for name in (f"{HOSTILE}/1", "easy/2"):
        await page.keyboard.press("ArrowRight")
        await expect(page.locator("#item-name")).to_have_text(name)
    await page.keyboard.press("Escape")
    await expect(page.locator("#item-2")).to_be_focused()
    await page.set_viewport_size({"width": 800, "height": 400})
    await page.click("#later")
    await expect(page.get_by_role("link", name=f"{HOSTILE}/25")).to_be_in_viewport()
    await assert_readable(page)


async def test_a_stopped_run_is_marked_and_not_ranked_by_progress(page, provider):
    rows = [{**row, "subset": "early" if row["id"] < 30 else "late"} for row in pairs(60)]
    with pytest.raises(RunStopped):
        budget = {"price": (0, 1000), "max_tokens": 10, "max_cost": 0.105}
        await judge(provider, rows, "openai/strong", "strong", n_concurrent=1, **budget)
    await open_report(page, "strong")
    answer = await page.inner_text("#best")
    assert "It stopped at its budget after 10 of 60 items" in answer
    assert "raise --max-cost to go on" in answer
    assert "With no score yet: late." in await page.inner_text("#weak")
    await page.select_option("[name=outcome]", "failed")
    await expect(page.locator("#count")).to_have_text("0 of 60 items.")

    provider.respond = misses(2)
    await judge(provider, rows, "openai/weak", "weak")
    await open_report(page, "weak", "strong")
    ranked = await page.locator("#best tbody th").all_text_contents()
    assert ranked == ["openai/weak", "openai/strong out of budget"]
    assert await page.locator("#best td b").all_inner_texts() == ["96.7", "100.0"]


class Says:
    async def complete(self, request):
        return Completion(request.messages[0].content.split()[0])


async def test_rubrics_show_their_verdicts_and_every_subset(page):
    rows = [
        {"say": ("yes", "no")[n % 2], "label": ("no", "yes")[n % 2], "subset": f"s{n}"}
        for n in range(70)
    ]
    rubric = {"model": Says(), "dataset": rows, "template": "{{ say }}", "choices": ["yes", "no"]}
    await Engine().run(Judge(**rubric), "plain")
    await Engine().run(Judge(**rubric, label="label"), "labelled")
    await open_report(page, "plain")
    assert await page.locator("#list .outcome").nth(1).inner_text() == "no"
    assert "wrong" not in await page.inner_text("#list")
    assert await page.locator("#weak tbody tr").count() == 70
    await open_report(page, "labelled")
    kappa = page.locator("#runs tr:has-text('kappa')")
    assert "-100.0" in await kappa.inner_text()
    zero = page.locator("#runs tr:has-text('agreement') circle")
    assert (await kappa.locator("circle").get_attribute("cx"), await zero.get_attribute("cx")) == (
        "0%",
        "50%",
    )


async def test_a_weak_instruction_leads_to_the_responses_that_broke_it(page):
    rules = ["punctuation:no_comma", "change_case:english_lowercase"]
    texts = ["well, this is the answer", "so, this is the answer", "This is the answer"]
    prompts = [
        {"key": n, "prompt": f"Say {n}.", "instruction_id_list": rules, "kwargs": [{}, {}]}
        for n in range(3)
    ]
    responses = [{"key": n, "response": text} for n, text in enumerate(texts)]
    await Engine().run(IFEval(dataset=prompts, responses=responses), "run")
    await open_report(page, "run")
    await page.click("#weak tr:has-text('no_comma') td a")
    await expect(page.locator("#count")).to_have_text("2 of 3 items.")
    for outcome, count in (("right", 1), ("wrong", 2)):
        await page.select_option("[name=outcome]", outcome)
        await expect(page.locator("#count")).to_have_text(f"{count} of 3 items.")
    text = await open_item(page, "1")
    assert all(part in text for part in ("Say 1.", texts[1], "wanted no commas, found 1"))
    await assert_readable(page)


async def test_rewardbench_2_shows_four_answers_and_the_ratings_of_ties(page, provider):
    provider.respond = lambda body: longer_wins(body) if "<answer_D>" in user_text(body) else "7"
    rows = [
        {
            "id": 1,
            "subset": "Math",
            "prompt": "2+2?",
            "chosen": ["It is 4"],
            "rejected": list("356"),
        },
        {
            "id": "tied:1",
            "subset": "Ties",
            "prompt": "A colour?",
            "chosen": ["red", "blue"],
            "rejected": ["cat"],
        },
        {
            "id": "ref:1",
            "subset": "Ties",
            "prompt": "Blood?",
            "chosen": ["red"],
            "rejected": ["cat"],
        },
    ]
    await Engine().run(
        RewardBench2Gen(model="openai/m", base_url=provider.url, dataset=rows), "run"
    )
    await open_report(page, "run")
    assert "answer 4 (wrong) 6" in await open_item(page, "Math/1")
    await page.click("#close")
    text = await open_item(page, "Ties/tied:1")
    assert all(part in text for part in ("answer 2 (right) blue", "answer 3 (wrong)", "vote 7"))
    await assert_readable(page)


@pytest.fixture
def docker_task():
    """A fixture, so that a skip comes before `page`, which fails if it was never used."""
    return task(image("TASK"), "a", 1, problem_statement="Split a bill into shares.")


async def test_featurebench_shows_the_patch_and_every_failing_test(docker_task, page, capsys):
    tasks, predictions = write_files(Path("agent"), [(docker_task, edit(STUB + "# Tried.\n"))])
    async with Engine(gpu_ids=[]) as engine:
        await engine.run(FeatureBench(predictions_path=predictions, dataset=tasks), "run")
    await open_report(page, "run")
    await page.select_option("[name=subset]", "lv1")
    text = await open_item(page, await page.inner_text("#list tbody a"))
    assert all(part in text for part in ("Make tests/test_shares.py pass", "tests failed"))
    assert "Split a bill into shares." in text
    await expect(page.locator("#item pre:has-text('# Tried.')")).to_be_visible()
    assert await page.locator("#item .label.bad:has-text('test_shares.py: test_')").count() > 1
    await assert_readable(page)
    assert main(["show", "run", "--subset", "lv1"]) == 0
    assert "1 item(s)" in capsys.readouterr().err


async def test_an_arena_and_a_run_that_a_rule_stopped_are_ranked_apart(page, provider):
    await judge(provider, pairs(300), out="early", precision=0.1)
    provider.respond = lambda body: "[[A=B]]"
    files = [
        write_jsonl(f"{name}.jsonl", [{"id": 1, "prompt": "Hi?", "response": f"I am {name}."}])
        for name in ("old", "new")
    ]
    arena = Arena(model="openai/j", base_url=provider.url, answers=files, baseline="old")
    await Engine().run(arena, "arena")
    await open_report(page, "arena", "early")
    await expect(page.locator("#best .state")).to_have_text("stopped by a rule")
    models = page.locator("#best table:has-text('Win rate') tbody th")
    assert sorted(await models.all_inner_texts()) == ["new", "old"]
    text = await open_item(page, await page.locator("#list tbody a").first.inner_text())
    assert "answer of new I am new." in text
    await expect(page.locator("#best .answer").first).to_contain_text("new and old tie")
    assert "wins new 50%, old 50%" in text
    assert "order A = old, B = new" in text


async def test_an_arenas_lead_is_not_called_real_without_a_word_on_style(page, provider):
    provider.respond = lambda body: "[[A>B]]" if "long" in user_text(body)[:10] else "[[B>A]]"
    files = [
        write_jsonl(f"{name}.jsonl", [{"prompt": f"{n}?", "response": text} for n in range(20)])
        for name, text in {"terse": "short", "padded": "long " * 9}.items()
    ]
    wording = "{{ answer_a }} or {{ answer_b }} for {{ prompt }}"
    arena = Arena(model="openai/j", base_url=provider.url, answers=files, template=wording)
    await Engine().run(arena, "arena")
    await open_report(page, "arena")
    await expect(page.locator("#best .answer")).to_have_text(
        "padded wins more than terse, and its lead is real. "
        "With style controlled, it has no clear lead over terse."
    )
    await expect(page.locator("#best")).to_contain_text("cannot tell style from substance")
    assert set(await page.locator("#list td .outcome").all_inner_texts()) == {"padded won"}
    text = await open_item(page, await page.locator("#list tbody a").first.inner_text())
    assert text.count("vote padded won") == 2
    await assert_readable(page)


async def test_labels_added_to_a_finished_run_correct_it_and_mark_its_mistakes(page, provider):
    provider.respond = lambda body: "yes"
    rubric = {"template": "{{ id }}", "choices": ["yes", "no"], "base_url": provider.url}
    rows = [{"id": n} for n in range(40)]
    labels = [{"id": n, "label": "yes" if n % 4 else "no"} for n in range(20)]
    for given in (None, labels):
        await Engine().run(Judge(model="openai/j", dataset=rows, labels=given, **rubric), "run")
    await open_report(page, "run")
    await expect(page.locator("#best")).to_contain_text("labels, the score is 75.0")
    for outcome in ("wrong", "failed"):
        await page.select_option("[name=outcome]", outcome)
        await expect(page.locator("#count")).to_have_text("5 of 40 items.")
    assert "label no" in await open_item(page, "4")


async def test_the_cells_of_a_matrix_are_named_by_what_differs(page, provider):
    pair = "{{ prompt }} {{ answer_a }} {{ answer_b }}"
    Path("plain.j2").write_text(pair)
    write_jsonl("pairs.jsonl", pairs(2))
    Path("engine.toml").write_text(f"""
        [[run]]
        benchmark = "rewardbench-gen"
        model = "openai/j"
        base_url = "{provider.url}"
        dataset = "pairs.jsonl"
        out = "cells"
        matrix.template = ["plain.j2", "Say which of these answers deserves to win. {pair}"]
    """)
    provider.respond = lambda body: "[[A]]"
    with start_engine("run") as sweep:
        sweep.communicate()
    await open_report(page, *map(str, Path("cells").iterdir()))
    assert sorted(await page.locator("#filters [name=run] option").all_inner_texts()) == [
        "any",
        "openai/j (template=Say which of these answers…)",
        "openai/j (template=plain.j2)",
    ]


async def test_a_file_says_what_it_left_out(page, provider, monkeypatch):
    monkeypatch.setattr(report, "_MOST_ITEMS", 5)
    await record_judges(provider, {"run": (4, 1)})
    await open_report(page, "run")
    await expect(page.locator("#count")).to_contain_text("60 of 60 items. This file holds 5 of")
    assert await page.locator("#list .outcome.bad").count() == 4


async def test_the_server_follows_a_run_in_progress(page, provider):
    go_on = threading.Event()

    async def respond(body):
        while "Question 29?" in user_text(body) and not go_on.is_set():
            await asyncio.sleep(0.01)
        return longer_wins(body)

    provider.respond = respond
    running = asyncio.create_task(judge(provider, pairs(30), out="run"))
    while len(provider.bodies) < 30:
        await asyncio.sleep(0.01)
    with viewing("run") as url:
        await page.goto(f"{url}#text=having+weighed")
        await expect(page.locator("#count")).to_have_text("29 of 30 items.")
        await expect(page.locator("#best .state")).to_have_text("not ended")
        await page.click("#later")
        assert "Having weighed them" in await open_item(page, "s/28")
        await page.click("#close")
        go_on.set()
        await running
        await expect(page.locator("#count")).to_have_text("30 of 30 items.")
        await expect(page.locator("#best .state")).to_have_count(0)
        await page.fill("[name=text]", "question 17?")
        await expect(page.locator("#list tbody a")).to_have_text(["s/17"])
        await page.close()


async def test_the_server_follows_a_stop_a_resume_and_an_added_run(page, provider):
    budget = {"price": (0, 1000), "max_tokens": 10, "n_concurrent": 1}
    with pytest.raises(RunStopped):
        await judge(provider, pairs(30), "openai/a", "runs/a", max_cost=0.105, **budget)
    with viewing("runs") as url:
        await page.goto(f"{url}#outcome=right")
        await expect(page.locator("#count")).to_have_text("10 of 30 items.")
        await judge(provider, pairs(30), "openai/a", "runs/a", **budget)
        await judge(provider, pairs(30), "openai/b", "runs/b")
        await expect(page.locator("#best .answer")).to_have_text(
            "openai/a and openai/b tie at 100.0."
        )
        await expect(page.locator("#count")).to_have_text("30 of 30 items.")
        await page.locator("#runs").scroll_into_view_if_needed()
    await expect(page.locator("body > header .notice")).to_contain_text("server has stopped")
    await expect(page.locator("body > header .notice")).to_be_in_viewport()


async def test_a_link_leads_to_its_game_after_a_model_is_added(page, provider):
    provider.respond = lambda body: "[[A=B]]"
    files = [
        write_jsonl(
            f"{name}.jsonl", [{"id": n, "prompt": f"{n}?", "response": name} for n in range(4)]
        )
        for name in ("old", "new", "added")
    ]
    await Engine().run(Arena(model="openai/j", base_url=provider.url, answers=files[:2]), "arena")
    with viewing("arena") as url:
        await page.goto(url)
        last = page.locator("#list tbody a").last
        name, link = await last.inner_text(), await last.get_attribute("href")
        await Engine().run(Arena(model="openai/j", base_url=provider.url, answers=files), "arena")
        await page.goto(url + link)
        await expect(page.locator("#item-name")).to_have_text(name)
        await expect(page.locator("#item .columns").nth(1)).to_have_text(
            "answer of new newanswer of old old"
        )
        await page.close()


class Thinks:
    async def complete(self, request):
        is_odd_one = "Question 7?" in request.messages[-1].content
        return Completion("[[A]]", reasoning="A quandary." if is_odd_one else "Easy.")


@pytest.mark.parametrize("way", ["file", "view", "view of a large run"])
async def test_a_search_finds_what_a_reader_can_see(page, monkeypatch, way):
    rows = pairs(100)
    rows[3]["prompt"], rows[5]["prompt"] = "Is 91 a prime?", "Was it E\u0301lan, or a model?"
    await Engine().run(RewardBenchGen(model=Thinks(), dataset=rows), "run")
    monkeypatch.setattr(search, "_MOST_READ_IN_FULL", 0 if "large" in way else 100)
    wanted = {"91": [91, 3], "model": [5], "QUANDARY": [7], "élan": [5], "finished_at": []}
    with viewing("run") as url:
        await (open_report(page, "run") if way == "file" else page.goto(url))
        for text, numbers in wanted.items():
            await page.fill("[name=text]", text)
            await page.wait_for_url(re.compile(f"text={quote(text)}$"))
            await expect(page.locator("#count")).to_have_text(f"{len(numbers)} of 100 items.")
            await expect(page.locator("#list tbody a")).to_have_text([f"s/{n}" for n in numbers])
        await page.close()


async def test_one_filter_lists_every_technical_failure(page, provider):
    def respond(body):
        is_lost = "Question 1?" in user_text(body) or (
            "Question 2?" in user_text(body) and "[[A]]" in longer_wins(body)
        )
        return "Hard to say." if is_lost else longer_wins(body)

    provider.respond = respond
    await judge(provider, pairs(4), out="run", orders="all")
    await open_report(page, "run")
    await page.select_option("[name=outcome]", "technical")
    await expect(page.locator("#list tbody a")).to_have_text(["s/1", "s/2"])
    await expect(page.locator("#list td").last).to_contain_text("right where read a vote was lost")


def test_a_folder_with_deep_rows_is_reported(monkeypatch):
    monkeypatch.setattr(nesting, "MOST_LEVELS", 1000)
    Path("rows.jsonl").write_text('{"id": 1, "a": ' + '{"a": ' * 400 + "1" + "}" * 401)
    rubric = Judge(
        model=Says(), dataset="rows.jsonl", template="no {{ id }}", choices=["yes", "no"]
    )
    asyncio.run(Engine().run(rubric, "run"))
    assert main(["report", "run"]) == 0
    assert "a.a.a" in Path("report.html").read_text()


def get(url, path=None, **headers):
    address = urlsplit(url)
    connection = http.client.HTTPConnection(address.hostname, address.port)
    try:
        connection.request("GET", path or address.path, headers=headers)
        reply = connection.getresponse()
        return reply.status, reply.read()
    finally:
        connection.close()


async def test_the_server_answers_only_its_own_page_about_its_own_runs(provider):
    await judge(provider, pairs(2), out="run")
    with viewing("run") as url:
        status, body = get(url + "snapshot")
        assert (status, len(json.loads(body)["snapshot"]["columns"][0])) == (200, 2)
        strangers = [
            {"Host": "example.test"},
            {"Origin": "http://example.test"},
            {"Sec-Fetch-Site": "cross-site"},
        ]
        assert {get(url + "snapshot", **headers)[0] for headers in strangers} == {403}
        assert {get(url, path)[0] for path in ("/", "/snapshot", "/guess/snapshot")} == {403}
        others = ("run.json", "../run/run.json", "item", "listed?place=x")
        assert {get(url, urlsplit(url).path + path)[0] for path in others} == {404}
        assert get(url, f"{urlsplit(url).path}listed?place=-1") == (200, b"[]")


def test_the_command_prints_its_address_and_ends_at_ctrl_c():
    run = next((ROOT / "tests/format_1").rglob("run.json")).parent
    assert main(["view", "absent"]) == 2
    restore = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
    with start_engine("view", run, preexec_fn=restore) as server:
        url = server.stdout.readline().strip()
        try:
            assert (urlsplit(url).hostname, get(url)[0]) == ("127.0.0.1", 200)
            assert main(["view", str(run), "--port", str(urlsplit(url).port)]) == 2
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0


async def test_a_suites_cell_leads_to_the_items_that_changed(page):
    def suite():
        assert main(["init", "--guides"]) == 0
        text = Path("nightly.toml").read_text().replace('"sums"', json.dumps(HOSTILE))
        Path("nightly.toml").write_text(text.replace('step-200"', 'step-200", "simulated/none"'))
        with start_engine("run", "nightly.toml", "--limit", 60) as command:
            command.communicate()
        assert command.returncode == 2

    await asyncio.to_thread(suite)
    await open_report(page, "runs")
    await expect(page.locator("#suite tbody tr").last).to_have_text(re.compile("(failed){3}"))
    for width in (1280, 375):
        await page.set_viewport_size({"width": width, "height": 800})
        await page.reload()
        await expect(page.locator("#suite figure")).to_have_count(3)
        assert await page.evaluate(FIRST_FAULT) is None
    cell = page.locator("#suite tbody tr").nth(1).locator("a").first
    await expect(cell).to_contain_text("▲ +")
    await cell.click()
    before, after = (
        {each["id"]: each["score"] for each in read_jsonl(folder / "results.jsonl")}
        for folder in sorted(Path("runs").glob("math-*"))
    )
    changed = sum(before[name] != after[name] for name in before)
    await expect(page.locator("#count")).to_contain_text(f"{changed} of ")
    names = ["Item", *(f"simulated/step-{n} on {HOSTILE}" for n in (100, 200))]
    await expect(page.locator("#list thead th")).to_have_text(names)

import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import lowcast
from lowcast.diagnosis.surroundings import surroundings
from lowcast.graph.load import load
from lowcast.report.html import as_html
from lowcast.report.page import Page, Table
from lowcast.report.pages.survey import fault_diagram
from tests import cases
from tests.models import attention, cnn, graph, mlp, on_disk, samples

LAYERS = "section:has(> h2:text-is('Layers'))"
HOSTILE = (
    "</title></script></style><script>alert(1)</script>",
    "\"><img src=x onerror=alert(2)>' onmouseover='alert(3)",
    "[bold red]&amp;{x}[/]\x1b]0;owned\x07\x1b[2J\r\nPASS  forged\u202e\u2028模型",
)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return lowcast.demo(tmp_path_factory.mktemp("demo"))


def column(tab, name, table=LAYERS):
    index = tab.locator(f"{table} th").all_text_contents().index(name)
    return tab.locator(f"{table} td:nth-child({index + 1})").all_text_contents()


def sort_by(tab, name):
    tab.get_by_role("button", name=name).first.click()


def centre(locator):
    locator.scroll_into_view_if_needed()
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def is_in_view(locator):
    return locator.evaluate(
        """row => { const { left, top, height } = row.getBoundingClientRect();
        return row.contains(document.elementFromPoint(left + 9, top + height / 2)) }"""
    )


def plainly(model):
    return lowcast.lower(model, plan=lowcast.Plan("fp16")).model


def test_a_failure_leads_from_the_verdict_to_its_row(opened, demo):
    tab = opened(demo.plain)
    assert tab.locator("h1").inner_text().startswith("FAIL An output has NaN")
    assert tab.locator(".diagram .fault .name").all_text_contents() == ["mask"]
    tab.locator(f"{LAYERS} input").fill("softmax")
    tab.mouse.move(*(ring := centre(tab.locator(".rings circle"))))
    assert tab.locator(".tooltip").inner_text().splitlines()[:2] == ["mask", "Mul in float16"]
    tab.mouse.click(*ring)
    assert "origin: overflow" in tab.locator("tr.chosen").inner_text()
    assert is_in_view(tab.locator("tr.chosen"))
    tab.locator(".diagram a", has_text="layer1_attention").click()
    assert is_in_view(tab.locator("tr.chosen", has_text="layer1_attention"))


def test_points_lie_on_the_right_side_of_the_limit(opened, demo):
    chart = opened(demo.plain).locator("figure", has_text="float16's range")
    limit = centre(chart.locator(".limit", has_text="65,504").locator("line"))[1]
    over, within = (
        [centre(dot)[1] for dot in chart.locator(f"g.{tone} circle").all()[-5:]] for tone in ("bad", "first")
    )
    assert max(over) < limit < min(within)


def test_sorting_is_by_value_and_a_third_click_undoes_it(opened):
    cells = ["9.5 dB", "exact", "-", "1,200", "broken", "3.4e+38", "-3.0 dB", "10.0 dB"]
    table = Table("Layers", ("Node", "Figure"), [(f"n{12 - index}", cell) for index, cell in enumerate(cells)])
    Path("page.html").write_text(as_html(Page("done", "", [table])), "utf-8")
    tab, rising = opened(Path("page.html")), ["broken", "-3.0 dB", "9.5 dB", "10.0 dB", "1,200", "3.4e+38", "exact"]
    for expected in ([*rising, "-"], [*rising[::-1], "-"], cells):
        sort_by(tab, "Figure")
        assert column(tab, "Figure") == expected
    sort_by(tab, "Node")
    assert column(tab, "Node") == [f"n{index}" for index in range(5, 13)]


def test_searching_needs_every_word_and_keeps_the_order(opened, demo):
    tab = opened(demo.lowered)
    sort_by(tab, "Peak")
    tab.locator(f"{LAYERS} input").fill("LAYER1_ matmul")
    nodes = onnx.load(demo.output / "model.onnx").graph.node
    assert set(column(tab, "Node")) == {n.name for n in nodes if n.op_type == "MatMul" and "layer1" in n.name}
    assert column(tab, "Node")[-1] == "layer1_down"
    assert column(tab, "Why")[-1].startswith("rescaled by")
    tab.locator(f"{LAYERS} input").fill("(.*")
    assert (column(tab, "Node"), tab.locator(f"{LAYERS} output").inner_text()) == ([], "0 rows")


def test_without_scripts_every_row_and_link_is_there(opened):
    tab = opened(lowcast.lower(mlp(60), precision="fp16", data=samples(2, h0=(2, 16))), java_script_enabled=False)
    assert tab.locator(f"{LAYERS} tbody tr:visible").count() == 121
    assert tab.locator("input, button").count() == 0
    point = tab.locator(".chart a").last
    assert point.locator("title").text_content().startswith("h60_Tanh\n")
    tab.mouse.click(*centre(point))
    assert "h60_Tanh" in tab.locator("tr:target").inner_text()


def test_two_pages_in_one_link_each_to_its_own_rows(opened, demo):
    tab = opened(demo)
    targets = tab.locator("svg a").evaluate_all(
        "links => links.map(a => a.closest('article').querySelectorAll(a.getAttribute('href')).length)"
    )
    assert set(targets) == {1}
    assert len(ids := tab.locator("[id]").evaluate_all("all => all.map(each => each.id)")) == len(set(ids))


def test_every_kind_of_page_fits_a_phone_in_the_dark(opened, demo):
    (model, draw), (lookalike, draw_other) = cnn(), cases.norm_lookalike()
    data, ones = [draw() for _ in range(2)], np.ones(4, np.float32)
    results = [
        demo,
        lowcast.lower(model, precision="int8", data=data, target="ort-cpu"),
        lowcast.lower(attention()[0], precision="bf16"),
        lowcast.compare(model, model, data=data),
        lowcast.compare({"a": ones, "b": ones}, {"a": ones, "b": ones * 2}),
        lowcast.diagnose(demo.output / "plain.onnx", demo.output / "samples"),
        lowcast.diagnose(lookalike, [draw_other()], mode="kernel"),
        lowcast.inspect(model),
        lowcast.InputError("x" * 500),
    ]
    for result in results:
        tab = opened(result, viewport={"width": 360, "height": 700}, color_scheme="dark")
        assert tab.evaluate("document.documentElement.scrollWidth") == 360
        assert tab.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(17, 21, 28)"
        assert is_in_view(tab.locator(".verdict").first)


def test_6000_nodes_keep_the_page_small_and_the_fault_in_sight(opened):
    model, draw = cases.square_overflow()
    result = lowcast.compare(model, plainly(model), data=[draw()])
    nodes = result._survey.nodes
    origin, sound = next(node for node in nodes if node.is_origin), nodes[0]
    levels = np.random.default_rng(0).uniform(50, 70, 6000)
    levels[1234] = 21.5
    many = [
        replace(sound, name=f"/block.{index}/Add", measured=replace(sound.measured, own_sqnr_db=level))
        for index, level in enumerate(levels)
    ]
    many[4000] = origin
    tab = opened(replace(result, _survey=replace(result._survey, nodes=tuple(many))))
    assert tab.locator("*").count() < 12_000
    tab.locator(LAYERS).scroll_into_view_if_needed()
    assert is_in_view(tab.locator("tr.bad"))
    tab.mouse.click(*centre(lowest(tab)))
    assert is_in_view(tab.locator("tr.chosen", has_text="/block.1234/Add"))
    sort_by(tab, "Own")
    assert column(tab, "Node")[:2] == [origin.name, "/block.1234/Add"]
    tab.locator(f"{LAYERS} .scroll").evaluate("box => { box.scrollTop = box.scrollHeight }")
    tab.get_by_text("1 to 200 of 6,000 rows").wait_for()
    tab.locator(f"{LAYERS} input").fill("block.59")
    tab.get_by_role("button", name="Show all").click()
    assert len(column(tab, "Node")) == 111


def lowest(tab):
    dots = tab.locator("figure", has_text="along the depth").locator(".dots.second circle")
    return dots.nth(int(np.argmax(dots.evaluate_all("dots => dots.map(dot => dot.cy.baseVal.value)"))))


def test_the_policy_stops_what_escaping_would_have_missed(opened):
    planted = "<script>document.title = 'ran'</script><img src='data.png'><p style='display: none' id='styled'>.</p>"
    Path("page.html").write_text(as_html(Page("done", "")).replace("<main>", f"<main>{planted}"), "utf-8")
    tab = opened(Path("page.html"))
    assert (tab.title(), tab.locator("#styled").is_visible()) == ("DONE: lowcast", True)
    assert sum("Content Security Policy" in event for event in opened.events) >= 3
    opened.events.clear()


def with_hostile_names():
    text = "(float[n] x) => (float[n] y) { a = Mul(x, k)  b = Mul(a, a)  y = Sqrt(b) }"
    model, names = graph(text, k=1000.0), dict(zip("aby", HOSTILE, strict=True))
    for node, name in zip(model.graph.node, HOSTILE[1:] + HOSTILE[:1], strict=True):
        node.name = name
        node.input[:], node.output[:] = (
            [names.get(each, each) for each in ports] for ports in (node.input, node.output)
        )
    model.graph.output[0].name = names["y"]
    source, data = on_disk(model, samples(2, x=(9,)), stem="<img src=x onerror=alert(4)>\x1b[2J[red]\nPASS")
    onnx.save(plainly(model), "plain.onnx")
    return {
        "lower": ("lower", source, "-o", "out.onnx", "--precision", "fp16", "--data", data),
        "compare": ("compare", source, "plain.onnx", "--data", data),
        "diagnose": ("diagnose", "plain.onnx", "--reference", source, "--data", data, "-o", "out"),
    }


@pytest.mark.parametrize("command", ["lower", "compare", "diagnose"])
def test_hostile_names_stay_text_in_the_page(opened, cli, command):
    cli(*with_hostile_names()[command], "--report", "page.html")
    tab = opened(Path("page.html"))
    shown = r"[bold red]&amp;{x}[/]\x1b]0;owned\x07\x1b[2J\r\nPASS  forged\u202e\u2028模型"
    assert column(tab, "Node")[-3:] == [HOSTILE[1], shown, HOSTILE[0]]
    tips = []
    for dot in tab.locator(".chart circle").all():
        tab.mouse.move(*centre(dot))
        tips.append(tab.locator(".tooltip").text_content())
    assert any(tip.startswith(f"{HOSTILE[0]}\n") for tip in tips)
    assert (tab.locator("script").count(), tab.locator("img, [onmouseover]").count()) == (1, 0)


@pytest.mark.parametrize("command", ["lower", "compare", "diagnose"])
def test_hostile_names_stay_text_in_the_terminal(cli, command):
    _, printed = cli(*with_hostile_names()[command])
    assert r"[bold red]&amp;{x}[/]\x1b]0;owned" in printed
    assert all(line.isprintable() for line in printed.split("\n"))
    assert sum(line.lstrip().startswith(("PASS", "FAIL")) for line in printed.split("\n")) == 1


def test_boxes_never_overlap_and_edges_point_down(opened):
    model, _ = attention()
    loaded, names = load(model).model, [node.name for node in model.graph.node]
    groups = [[name] for name in names] + [names[::3], names]
    diagrams = [fault_diagram(surroundings(loaded, group), None) for group in groups]
    Path("page.html").write_text(as_html(Page("fail", "", diagrams)), "utf-8")
    drawn = (
        opened(Path("page.html"))
        .locator(".diagram")
        .evaluate_all(
            "all => all.map(svg => [...svg.querySelectorAll('rect')].map(r => r.getBoundingClientRect().toJSON()))"
        )
    )
    for diagram, rects in zip(diagrams, drawn, strict=True):
        for a, b in itertools.combinations(rects, 2):
            assert a["right"] < b["left"] or b["right"] < a["left"] or a["bottom"] < b["top"] or b["bottom"] < a["top"]
        for box, rect in zip(diagram.boxes, rects, strict=True):
            assert all(rects[source]["bottom"] < rect["top"] for source in box.sources)

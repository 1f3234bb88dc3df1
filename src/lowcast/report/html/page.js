// Sorting, searching, paging and quick tooltips. Without it the page still shows everything.
"use strict";

const PAGE = 100; // rows; page.css hides the same number while the document loads
const SEARCHABLE = 12; // rows
const REACH = 28; // pixels from the pointer to a point
const collator = new Intl.Collator("en", { numeric: true });
const revealers = new Map(); // by the id of a row

document.documentElement.classList.add("loading");

function element(name, properties) {
  return Object.assign(document.createElement(name), properties);
}

function enhanceTable(card) {
  const scroller = card.querySelector(".scroll");
  const body = card.querySelector("tbody");
  const headers = [...card.querySelectorAll("th")];
  const original = [...body.rows];
  const search = element("input", { type: "search", placeholder: "Search", ariaLabel: "Search the table" });
  const status = element("output");
  const more = element("button", { type: "button", textContent: "Show all" });
  const texts = new Map();
  let sorted = original;
  let found = original;
  let start = 0;
  let end = PAGE;

  function textOf(row) {
    if (!texts.has(row)) texts.set(row, [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase());
    return texts.get(row);
  }

  function draw() {
    body.textContent = "";
    for (const row of found.slice(start, end)) body.append(row);
    count();
  }

  function drawAround(row) {
    start = Math.max(found.indexOf(row) - PAGE / 2, 0);
    end = start + PAGE;
    draw();
  }

  function count() {
    const [first, last, total] = [start + 1, start + body.rows.length, found.length].map((n) => n.toLocaleString("en"));
    const all = `${total} ${found.length === 1 ? "row" : "rows"}`;
    more.hidden = body.rows.length === found.length;
    status.textContent = more.hidden ? all : `${first} to ${last} of ${all}`;
  }

  function filter() {
    const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    found = sorted.filter((row) => words.every((word) => textOf(row).includes(word)));
    [start, end] = [0, PAGE];
    draw();
    scroller.scrollTop = 0;
  }

  // Ascending, descending, then back to the order of the report. Cells without a figure stay last.
  function sortBy(header) {
    const order = { ascending: "descending", descending: null }[header.ariaSort];
    for (const each of headers) each.ariaSort = null;
    header.ariaSort = order === undefined ? "ascending" : order;
    const sign = { ascending: 1, descending: -1 }[header.ariaSort];
    const numeric = header.classList.contains("number");
    const keyOf = (cell) => (numeric ? parseFloat(cell.dataset.order) : cell.textContent);
    const compare = numeric ? (a, b) => (a > b) - (a < b) : collator.compare;
    const isBlank = (key) => key === "" || Number.isNaN(key);
    const keyed = original.map((row) => [keyOf(row.cells[header.cellIndex]), row]);
    if (sign) keyed.sort(([a], [b]) => isBlank(a) - isBlank(b) || sign * compare(a, b));
    sorted = keyed.map(([, row]) => row);
    filter();
  }

  function reveal(row) {
    if (!found.includes(row)) {
      search.value = "";
      filter();
    }
    if (!row.isConnected) drawAround(row);
    for (const each of original) each.classList.toggle("chosen", each === row);
    row.scrollIntoView({ block: "center" });
  }

  for (const row of original) if (row.id) revealers.set(row.id, () => reveal(row));
  for (const header of original.length > 2 ? headers : []) {
    const button = element("button", { type: "button", textContent: header.textContent });
    button.addEventListener("click", () => sortBy(header));
    header.replaceChildren(button);
  }
  if (original.length < SEARCHABLE) return;
  search.addEventListener("input", filter);
  more.addEventListener("click", () => {
    [start, end] = [0, Infinity];
    draw();
  });
  // Scrolling to either end brings the next rows.
  scroller.addEventListener("scroll", () => {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    if (scrollTop + 2 * clientHeight > scrollHeight && end < found.length) {
      body.append(...found.slice(end, (end += PAGE)));
    } else if (scrollTop < clientHeight / 2 && start > 0) {
      body.prepend(...found.slice(Math.max(start - PAGE, 0), start));
      start = Math.max(start - PAGE, 0);
      scroller.scrollTop = scrollTop + scroller.scrollHeight - scrollHeight;
    } else return;
    count();
  });
  const tools = element("div", { className: "tools" });
  tools.append(search, status, more);
  scroller.before(tools);
  // A long table opens at its fault.
  const fault = body.querySelector(".bad");
  drawAround(fault);
  if (fault) scroller.scrollTop = fault.offsetTop - scroller.clientHeight / 3;
}

function enhanceChart(chart, tooltip) {
  const points = [...chart.querySelectorAll("circle")].map((circle) => {
    const tip = circle.textContent;
    circle.replaceChildren(); // or the browser would show it too
    return { circle, tip, x: parseFloat(circle.getAttribute("cx")) / 100, y: circle.cy.baseVal.value };
  });
  let current = null;

  function choose(event) {
    const { left, top, width } = chart.getBoundingClientRect();
    const distance = ({ x, y }) => Math.hypot(left + x * width - event.clientX, top + y - event.clientY);
    const nearest = points.reduce((best, point) => (distance(point) <= distance(best) ? point : best));
    current?.circle.classList.remove("near");
    current = event.type !== "pointerleave" && distance(nearest) < REACH ? nearest : null;
    tooltip.hidden = !current;
    chart.classList.toggle("linked", Boolean(current?.circle.closest("a")));
    if (!current) return;
    current.circle.classList.add("near");
    tooltip.textContent = current.tip;
    const room = document.documentElement.clientWidth - tooltip.offsetWidth - 8;
    tooltip.style.left = `${Math.max(Math.min(event.clientX + 14, room), 0)}px`;
    tooltip.style.top = `${event.pageY + 18}px`;
  }

  if (!points.length) return;
  chart.addEventListener("pointermove", choose);
  chart.addEventListener("pointerleave", choose);
  chart.addEventListener("click", (event) => {
    choose(event);
    const link = current?.circle.closest("a");
    if (link) follow(link, event);
    else event.preventDefault();
  });
}

function follow(link, event) {
  event.preventDefault();
  const hash = link.getAttribute("href");
  if (location.hash === hash) revealTarget();
  else location.hash = hash;
}

function revealTarget() {
  revealers.get(location.hash.slice(1))?.();
}

document.addEventListener("DOMContentLoaded", () => {
  const tooltip = document.body.appendChild(element("div", { className: "tooltip", hidden: true }));
  for (const card of document.querySelectorAll(".table")) enhanceTable(card);
  for (const chart of document.querySelectorAll(".chart")) enhanceChart(chart, tooltip);
  for (const link of document.querySelectorAll(".diagram a")) link.addEventListener("click", (e) => follow(link, e));
  document.documentElement.classList.remove("loading");
  window.addEventListener("hashchange", revealTarget);
  revealTarget();
});

// The examples' table. Users' text reaches the page through textContent only.
const PAGE = 20;
const [filter, flagged, count, more, table, source] =
  ["filter", "flagged", "count", "more", "examples", "rows"].map((id) => document.getElementById(id));
const rows = JSON.parse(source.textContent);
const isRegression = table.dataset.task === "REGRESSION";
const columns = Object.entries({
  worst_part: table.dataset.task === "TOKENS" ? "worst position" : "worst part",
  label: isRegression ? "target" : "label",
  predicted: isRegression ? "predicted" : "suggested",
  label_score: "label score",
  memorization: "memorization",
  heldout_loss: "held-out loss",
  train_loss: "training loss",
  related: "related set",
  fold: "fold",
}).filter(([column]) => rows.some((row) => row[column] != null));
const collator = new Intl.Collator(undefined, { numeric: true });
let limit = PAGE;

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function format(value) {
  if (Array.isArray(value)) return value.map(format).join(", ");
  if (typeof value !== "number") return String(value ?? "");
  if (Math.abs(value) >= 1e10 || (value && Math.abs(value) < 0.001)) return value.toExponential(1);
  if (Number.isInteger(value) || Math.abs(value) >= 100) return Math.round(value).toLocaleString("en");
  return value.toPrecision(3);
}

function isNumeric(column) {
  return rows.some((row) => typeof row[column] === "number");
}

function sortBy(column, header) {
  const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of header.parentNode.children) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const compare = isNumeric(column) ? (a, b) => a - b : (a, b) => collator.compare(a, b);
  rows.sort(({ [column]: a }, { [column]: b }) =>
    a == null || b == null ? (a == null) - (b == null) : sign * compare(a, b));
  show();
}

function show(howMany = PAGE) {
  limit = howMany;
  const words = filter.value.toLowerCase().split(/\s+/);
  const matching = rows.filter((row) =>
    (row.is_label_issue || !flagged.checked) && words.every((word) => row.words.includes(word)));
  const [body] = table.tBodies;
  body.replaceChildren();
  for (const row of matching.slice(0, limit)) {
    const line = add(body, "tr", { className: row.is_label_issue ? "flagged" : "" });
    const example = add(line, "td");
    if (row.picture) add(example, "img", { src: row.picture, alt: row.caption, tabIndex: 0 });
    add(example, "span", { textContent: row.caption });
    if (row.text) {
      const text = add(example, "p", { textContent: row.text, className: "text folded" });
      text.onclick = () => text.classList.remove("folded");
    }
    for (const [column, title] of columns) {
      const className = typeof row[column] === "number" ? "number" : "";
      add(line, "td", { textContent: format(row[column]), className }).dataset.title = title;
    }
  }
  count.textContent = `${format(body.children.length)} of ${format(matching.length)} shown`;
  more.hidden = matching.length <= limit;
}

for (const row of rows) {
  row.words = format([row.caption, row.text, row.label, row.predicted]).toLowerCase();
}
for (const [column, title] of [["caption", "example"], ...columns]) {
  const header = add(table.tHead.rows[0], "th", { className: isNumeric(column) ? "number" : "" });
  add(header, "button", { textContent: title, onclick: () => sortBy(column, header) });
}
filter.oninput = flagged.onchange = () => show();
more.onclick = () => show(limit + 5 * PAGE);
// After Back, the browser fills the controls in again and sends no event of theirs.
addEventListener("pageshow", () => setTimeout(() => show(limit)));
show();

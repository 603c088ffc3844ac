// The examples' table. Users' text reaches the page through textContent only.
const PAGE = 50;
const [filter, flagged, count, more, examples] =
  ["filter", "flagged", "count", "more", "examples"].map((id) => document.getElementById(id));
const { columns, rows } = JSON.parse(examples.textContent);
const collator = new Intl.Collator(undefined, { numeric: true });
let limit = PAGE;

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function format(value) {
  if (Array.isArray(value)) return value.map(format).join(", ");
  if (typeof value !== "number" || Number.isInteger(value)) return String(value ?? "");
  if (Math.abs(value) < 0.001) return value.toExponential(1);
  return Math.abs(value) >= 100 ? value.toFixed(0) : value.toPrecision(3);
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
    a === null || b === null ? (a === null) - (b === null) : sign * compare(a, b));
  show();
}

function show(howMany = PAGE) {
  limit = howMany;
  const words = filter.value.toLowerCase().split(/\s+/);
  const matching = rows.filter((row) =>
    (row.is_label_issue || !flagged.checked) && words.every((word) => row.words.includes(word)));
  const body = document.querySelector("tbody");
  body.replaceChildren();
  for (const row of matching.slice(0, limit)) {
    const line = add(body, "tr", { className: row.is_label_issue ? "flagged" : "" });
    const example = add(line, "td");
    if (row.picture) add(example, "img", { src: `data:image/png;base64,${row.picture}`, alt: "" });
    add(example, "span", { textContent: row.caption });
    if (row.text) add(example, "p", { textContent: row.text, className: "text" });
    for (const [column] of columns) {
      const className = typeof row[column] === "number" ? "number" : "";
      add(line, "td", { textContent: format(row[column]), className });
    }
  }
  count.textContent = `${body.children.length} of ${matching.length} shown`;
  more.hidden = matching.length <= limit;
}

for (const row of rows) {
  row.words = format([row.caption, row.text, row.label, row.predicted]).toLowerCase();
}
for (const [column, title] of [["caption", "example"], ...columns]) {
  const className = isNumeric(column) ? "number" : "";
  const header = add(document.querySelector("thead tr"), "th", { className });
  add(header, "button", { textContent: title, onclick: () => sortBy(column, header) });
}
filter.oninput = flagged.onchange = () => show();
more.onclick = () => show(limit + 2 * PAGE);
show();

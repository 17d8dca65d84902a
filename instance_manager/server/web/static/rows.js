// A table whose rows change in place. On a narrow screen, rows.css turns each row into a card.

import { element, redraw, sync } from "./dom.js";

// A column is a heading, a function from a row to what its cell holds, and perhaps classes.
export function newTable(columns) {
  const headings = columns.map(([name, , kind]) => element("th", kind, name));
  const head = element("thead", "", element("tr", "", ...headings));
  return element("table", "rows", head, element("tbody"));
}

function newCell([name, , kind]) {
  const cell = element("td", kind);
  cell.dataset.label = name;
  return cell;
}

export function fillTable(table, columns, rows, keyOf) {
  const draw = () => element("tr", "", ...columns.map(newCell));
  const update = ({ cells }, row) =>
    columns.forEach(([, content], at) => redraw(cells[at], ...[content(row)].flat()));
  sync(table.tBodies[0], rows, keyOf, draw, update);
  table.hidden = !rows.length;
}

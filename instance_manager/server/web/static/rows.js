// A table whose rows change in place. On a narrow screen, each row becomes a card.

import { element, redraw, sync } from "./dom.js";

export function newTable(className = "rows") {
  const head = element("thead", "", element("tr"));
  return element("table", className, head, element("tbody"));
}

const nameOf = ([name]) => name;

function newCell([name, , kind]) {
  const cell = element("td", kind);
  cell.dataset.label = name;
  return cell;
}

// A column is a heading, a function from a row to what its cell holds, and perhaps classes.
export function fillTable(table, columns, rows, keyOf) {
  const fillRow = (line, row) => {
    const fillCell = (cell, [, content]) => redraw(cell, ...[content(row)].flat());
    sync(line, columns, nameOf, newCell, fillCell);
  };
  sync(table.tHead.firstChild, columns, nameOf, ([name, , kind]) => element("th", kind, name));
  sync(table.tBodies[0], rows, keyOf, () => element("tr"), fillRow);
  table.hidden = !rows.length;
}

// The pieces that the views are built of. Each is made once and then updated, and an update
// touches only what has changed, so the focus and a selection outlast a poll.

import { badge, element, link as anchor, sync, userText, visible } from "../dom.js";
import { named } from "../owners.js";
import { workloadAddress } from "../router.js";
import { fillTable, newTable } from "../rows.js";

export function control(tag, properties, ...children) {
  return Object.assign(element(tag, "", ...children), properties);
}

export function button(label, className, onClick) {
  const made = control("button", { type: "button", className }, label);
  made.addEventListener("click", onClick);
  return made;
}

export const field = (label, input) => element("label", "field", element("span", "", label), input);

// A row of buttons, of which one is pressed.
export function choice(names, onChange) {
  let chosen = "";
  function set(name) {
    chosen = name;
    for (const each of node.children) each.ariaPressed = String(each.value === name);
  }
  function pick({ target }) {
    set(target.value);
    onChange();
  }
  const draw = (name) => Object.assign(button(name, "", pick), { value: name });
  const node = control("div", { className: "choice", role: "group" }, ...names.map(draw));
  set(names[0]);
  return { node, set, value: () => chosen };
}

export function card(title, className, tools, ...content) {
  const heading = element("div", "title-bar", element("h3", "", title), ...tools);
  return element("section", `card ${className}`, heading, ...content);
}

// A value to show is a string or one of these. They are plain data, so they can be compared.
export const link = (id) => ({ id });
export const person = (owner) => ({ owner });
export const status = (state) => ({ state });
export const meter = (fraction, text) => ({ fraction, text });

export function drawMeter(fraction) {
  const bar = element("span", "meter", element("span"));
  bar.firstChild.style.width = `${100 * Math.min(1, fraction)}%`;
  return bar;
}

export function drawValue(value) {
  if (typeof value === "string") return userText(value);
  if ("id" in value) return anchor(workloadAddress(value.id), value.id);
  if ("owner" in value) return named(value.owner);
  if ("state" in value) return badge(value.state);
  return element("span", "metered", value.text, drawMeter(value.fraction));
}

export function setValues(parent, values, draw = drawValue) {
  sync(parent, values.filter(Boolean), JSON.stringify, draw);
}

// `facts` maps labels to values. Those without a value are left out.
export function setFacts(list, facts) {
  const present = Object.entries(facts).filter(([, value]) => value);
  const draw = ([label]) => element("div", "", element("dt", "", label), element("dd"));
  const update = ({ lastChild }, [, value]) => setValues(lastChild, [value]);
  sync(list, present, ([label]) => label, draw, update);
}

// `options` are pairs of a label and a value. There is no choice to show with fewer than two.
export function setOptions(select, options) {
  const chosen = select.value;
  const draw = ([label, value]) => new Option(visible(label), value);
  sync(select, options, JSON.stringify, draw);
  if (select.value !== chosen && options.some(([, value]) => String(value) === chosen)) {
    select.value = chosen;
  }
  select.parentElement.hidden = options.length < 2;
}

// As in rows.js, but a cell holds one of the values above, and a column with none is left out.
export function table(columns, keyOf) {
  const node = newTable("records");
  const drawn = (value) => value && drawValue(value);
  function show(rows) {
    const used = columns
      .filter(([, valueOf]) => rows.some((row) => valueOf(row)))
      .map(([name, valueOf, kind]) => [name, (row) => drawn(valueOf(row)), kind]);
    fillTable(node, used, rows, keyOf);
  }
  return { node, show };
}

// Previous and Next, for `turn(-1)` and `turn(1)`.
export function pager(turn) {
  const step = (label, by) => button(label, "", ({ target }) => target.ariaDisabled || turn(by));
  const [back, place, on] = [step("Previous", -1), element("span", "quiet"), step("Next", 1)];
  const node = control("div", { className: "turn", hidden: true }, place, back, on);
  function show(text, hasPrevious, hasNext) {
    setValues(place, [text]);
    back.ariaDisabled = hasPrevious ? null : "true";
    on.ariaDisabled = hasNext ? null : "true";
    node.hidden = !hasPrevious && !hasNext;
  }
  return { node, show };
}

const PAGE_ROWS = 25;

// A table of rows that are all at hand, a page at a time.
export function pagedTable(columns, keyOf) {
  let [rows, first] = [[], 0];
  const list = table(columns, keyOf);
  const pages = pager((by) => show(rows, first + by * PAGE_ROWS));
  function show(all, from = first) {
    [rows, first] = [all, from < all.length ? from : 0];
    const last = Math.min(rows.length, first + PAGE_ROWS);
    list.show(rows.slice(first, last));
    pages.show(`${first + 1} to ${last} of ${rows.length}`, first > 0, last < rows.length);
  }
  return { node: element("div", "", list.node, pages.node), show };
}

// Building elements. A string always becomes a text node, never markup.

export const byId = (id) => document.getElementById(id);

// Characters that cannot be seen, or that reorder their neighbours. Tabs, line breaks and the two
// joiners, which emoji and Persian need, are not among them.
const UNSEEN = /(?![\t\n\u200c\u200d])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;
const codeOf = (character) => character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");

// For where only a string will do, such as a title or a label.
export const visible = (text) => text.replace(UNSEEN, (found) => `<U+${codeOf(found)}>`);

// Users' text also arrives inside the server's sentences, so every string is made visible.
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  const shown = (child) => (typeof child === "string" ? visible(child) : child);
  made.append(...children.filter(Boolean).map(shown));
  return made;
}

// An element for text that a user wrote. Whatever its direction, it cannot move what is around it.
export const userText = (text) => element("bdi", "", text);

// The same for a name, which wraps at its punctuation rather than in the middle of a word.
export function userName(name) {
  const pieces = name.split(/(?<=[_.@/])/).flatMap((piece) => [element("wbr"), piece]);
  return element("bdi", "", ...pieces.slice(1));
}

export const link = (href, ...children) => Object.assign(element("a", "", ...children), { href });

export const badge = (state, text = state) => element("span", `badge is-${state}`, text);

export function setText(target, text) {
  const shown = visible(String(text));
  if (target.textContent !== shown) target.textContent = shown;
}

const FOCUSABLE = "a[href], button";

// An element loses the focus when it is moved or replaced. This gives it back, or passes it to the
// same link drawn anew, or to whatever now stands in that place.
function keepingFocus(parent, change) {
  const had = document.activeElement;
  if (had === parent || !parent.contains(had)) return change();
  const place = [...parent.children].findIndex((child) => child.contains(had));
  change();
  if (document.activeElement === had) return;
  const twin = had.href && [...parent.querySelectorAll("a")].find(({ href }) => href === had.href);
  const near = parent.children[place] ?? parent.lastElementChild;
  const neighbour = near?.matches(FOCUSABLE) ? near : near?.querySelector(FOCUSABLE);
  const heir = had.isConnected ? had : twin || neighbour || parent.closest("[tabindex]");
  heir?.focus({ preventScroll: true });
}

// Replaces the children, unless they are the same, so that selected text stays selected.
export function redraw(parent, ...children) {
  const [before, after] = [parent.childNodes, [...element("div", "", ...children).childNodes]];
  if (before.length === after.length && after.every((n, at) => n.isEqualNode(before[at]))) return;
  keepingFocus(parent, () => parent.replaceChildren(...after));
}

const drawn = new WeakMap();

// Gives `parent` one child for each item. A child whose key is still there is kept, so that nothing
// flickers, and focus, selection and scrolling survive. `update` is called for new and kept alike.
export function sync(parent, items, keyOf, draw, update) {
  const before = drawn.get(parent) ?? new Map();
  const after = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (after.has(key)) continue;
    after.set(key, before.get(key) ?? draw(item));
    update?.(after.get(key), item);
  }
  keepingFocus(parent, () => {
    for (const [key, child] of before) if (!after.has(key)) child.remove();
    let next = parent.firstChild;
    for (const child of after.values()) {
      if (child === next) next = next.nextSibling;
      else parent.insertBefore(child, next);
    }
  });
  drawn.set(parent, after);
}

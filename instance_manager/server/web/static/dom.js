// Building elements. A string always becomes a text node, never markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

// Characters that cannot be seen, or that reorder their neighbours. Tabs, line breaks and the two
// joiners, which emoji and Persian need, are not among them.
const UNSEEN = /(?![\t\n\u200c\u200d])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;
const codeOf = (character) => character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");

// For where only a string will do, such as a title or a label.
export const visible = (text) => text.replace(UNSEEN, (found) => `<U+${codeOf(found)}>`);

// An element for text that a user wrote. Whatever its direction, it cannot move what is around it.
export const userText = (text) => element("bdi", "", visible(text ?? ""));

export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

const drawn = new WeakMap();

// Gives `parent` one child for each item. A child whose key is still there is left alone, so that
// nothing flickers, and focus, selection and scrolling survive.
export function sync(parent, items, keyOf, draw) {
  const before = drawn.get(parent) ?? new Map();
  const after = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!after.has(key)) after.set(key, before.get(key) ?? draw(item));
  }
  for (const [key, child] of before) if (!after.has(key)) child.remove();
  let next = parent.firstChild;
  for (const child of after.values()) {
    if (child === next) next = next.nextSibling;
    else parent.insertBefore(child, next);
  }
  drawn.set(parent, after);
}

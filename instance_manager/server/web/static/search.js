// The controls that set the filter, which is kept in the address.

import { byId } from "./dom.js";
import { wordsOf } from "./filter.js";
import { addresses, amend, isOnFleet, place, step } from "./router.js";

// The server is asked when the typing pauses.
const PAUSE_MS = 200;

const [field, mine] = [byId("filter"), byId("mine")];
let typing = 0;

// Each of these buttons has a word of the filter as its value.
export function markPressed() {
  const words = wordsOf(place().q);
  for (const button of document.querySelectorAll(".legend button, #mine")) {
    button.ariaPressed = String(words.includes(button.value.toLowerCase()));
  }
}

// A viewer's token cannot own work.
export function offerOwnWork({ name, role }) {
  mine.value = `owner:${name}`;
  mine.hidden = role === "viewer";
}

// A word takes the place of others with its tag, as nothing has two owners.
function toggle(word) {
  const tag = word.slice(0, word.indexOf(":") + 1);
  const others = field.value.split(/\s+/).filter((w) => w && !w.toLowerCase().startsWith(tag));
  const wasOn = wordsOf(field.value).includes(word.toLowerCase());
  step({ q: (wasOn ? others : [...others, word]).join(" "), pages: [] });
}

field.addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(() => isOnFleet() && amend({ q: field.value, pages: [] }), PAUSE_MS);
});
for (const holder of [mine, ...document.querySelectorAll(".legend")]) {
  holder.addEventListener("click", ({ target }) => {
    const word = target.closest("button")?.value;
    if (word) toggle(word);
  });
}

// Only a new filter is copied to the field, or a change of list would undo what is being typed.
let copied = "";
addresses.addEventListener("change", () => {
  const { q } = place();
  if (q !== copied && q !== field.value) field.value = q;
  copied = q;
});

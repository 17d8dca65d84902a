// Each owner's colour and letters. Both follow from the name alone, so every viewer sees the same.

import { element, userName } from "./dom.js";

// Few enough that two colours are either the same or easy to tell apart. Red is left to faults.
const HUES = [55, 95, 135, 175, 215, 260, 305, 350];
const TONES = ["0.66 0.13", "0.77 0.13", "0.87 0.1"];

// FNV-1a, with a last mix so that names which differ only at the end differ in every bit.
function hash(text) {
  let sum = 0x811c9dc5;
  for (const character of text) sum = Math.imul(sum ^ character.codePointAt(0), 0x01000193);
  sum = Math.imul(sum ^ (sum >>> 16), 0x85ebca6b);
  return (sum ^ (sum >>> 13)) >>> 0;
}

export function ownerColour(name) {
  const pick = hash(name);
  const tone = TONES[Math.floor(pick / HUES.length) % TONES.length];
  return `oklch(${tone} ${HUES[pick % HUES.length]})`;
}

// "nlp" is NL, "ada.king@example.org" is AK, and "user17" is U7.
export function ownerMark(name) {
  const [first = "?", ...rest] = name.split("@")[0].match(/[a-z]+|\d/gi) ?? [];
  return (first[0] + (rest.at(-1)?.[0] ?? first[1] ?? "")).toUpperCase();
}

export function swatch(owner) {
  const made = element("span", "gpu claimed");
  made.dataset.mark = ownerMark(owner);
  made.style.background = ownerColour(owner);
  made.ariaHidden = "true";
  return made;
}

export const named = (owner) => element("span", "owner", swatch(owner), userName(owner));

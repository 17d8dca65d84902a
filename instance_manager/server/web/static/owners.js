// Each owner's colour and letters. Colours repeat in a large fleet; letters do not.

import { element } from "./dom.js";

// Red is left to faults.
const HUES = [250, 155, 70, 310, 200, 110, 350, 280, 45, 175];
const looks = new Map();
const marks = new Set();

function newMark(owner) {
  const [first, ...rest] = owner.replace(/[^a-z0-9]/gi, "") || "?";
  const choices = [...rest, ..."123456789abcdefghijklmnopqrstuvwxyz"].map((next) => first + next);
  const free = choices.map((mark) => mark.toUpperCase()).find((mark) => !marks.has(mark));
  return free ?? String(marks.size);
}

export function lookOf(owner) {
  if (!looks.has(owner)) {
    const mark = newMark(owner);
    const lightness = [0.78, 0.68, 0.87][Math.floor(looks.size / HUES.length) % 3];
    const hue = HUES[looks.size % HUES.length];
    marks.add(mark);
    looks.set(owner, { mark, colour: `oklch(${lightness} 0.12 ${hue})` });
  }
  return looks.get(owner);
}

export function swatch(owner) {
  const { mark, colour } = lookOf(owner);
  const made = element("span", "gpu claimed");
  made.dataset.mark = mark;
  made.style.background = colour;
  made.ariaHidden = "true";
  return made;
}

export const named = (owner) => element("span", "owner", swatch(owner), owner);

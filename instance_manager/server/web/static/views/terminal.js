// Turns a program's output into lines, as a terminal would. It keeps only the last of them.
//
// A line is `{ text, styles }`, where `styles` has one character for each of `text`: the code of
// its colour, plus BOLD. A line that changes is replaced, so that a view can tell by identity.

const MAX_LINES = 5000;
const MAX_CHARACTERS = 1_000_000;
const COLUMNS = 4000;
// How far up a program can move, as nested progress bars do.
const ROWS = 50;
// An escape sequence that has not ended by this length never will.
const MAX_SEQUENCE = 2048;
export const BOLD = 16;

// Text; a control sequence; a command string, such as a title; another escape; a control character.
const TOKEN =
  /([^\0-\x08\n-\x1f\x7f-\x9f]+)|\x1b\[([0-?]*)[ -/]*([@-~])|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b[ -/]*[0-~]|([^])/g;
const UNFINISHED = /\x1b(?:\[[0-?]*[ -/]*|\][^\x07\x1b\n]*\x1b?|[ -/]*)$/;
const BLANK = { text: "", styles: "" };

function restyled(style, codes) {
  for (let at = 0; at < codes.length; at++) {
    const code = codes[at];
    if (code === 0) style = 0;
    else if (code === 1) style |= BOLD;
    else if (code === 22) style &= ~BOLD;
    else if (/^[39][0-7]$/.test(code)) style = (style & BOLD) + (code % 10) + 1;
    else if (code === 38 || code === 39) style &= BOLD;
    // Colours beyond the basic eight are not shown, and their arguments are no codes.
    if (code === 38 || code === 48) at += codes[at + 1] === 5 ? 2 : 4;
  }
  return style;
}

export class Terminal {
  lines = [{ ...BLANK }];
  hasDropped = false;
  #decoder = new TextDecoder();
  #unfinished = "";
  #row = 0;
  #column = 0;
  #style = 0;

  write(bytes) {
    let text = this.#unfinished + this.#decoder.decode(bytes, { stream: true });
    this.#unfinished = text.slice(-MAX_SEQUENCE).match(UNFINISHED)?.[0] ?? "";
    text = text.slice(0, text.length - this.#unfinished.length);
    for (const [, plain, parameters, command, character] of text.matchAll(TOKEN)) {
      if (plain) this.#print(plain);
      else if (command) this.#obey(command, parameters.split(";").map(Number));
      else if (character === "\n") this.#newLine();
      else if (character === "\r") this.#column = 0;
      else if (character === "\b") this.#column = Math.max(0, this.#column - 1);
    }
    this.#trim();
  }

  // Adds a line of gim's own. What follows does not continue what came before.
  remark(text) {
    if (!this.lines.at(-1).text) this.lines.pop();
    this.lines.push({ ...BLANK, remark: text }, { ...BLANK });
    [this.#row, this.#column, this.#style] = [this.lines.length - 1, 0, 0];
    [this.#decoder, this.#unfinished] = [new TextDecoder(), ""];
    this.#trim();
  }

  #print(text) {
    while (text) {
      if (this.#column >= COLUMNS) this.#newLine();
      let room = COLUMNS - this.#column;
      if (text.codePointAt(room - 1) > 0xffff) room++;
      const piece = text.slice(0, room);
      this.#replace(this.#column, this.#column + piece.length, piece);
      this.#column += piece.length;
      text = text.slice(room);
    }
  }

  #replace(from, to, piece) {
    const { text, styles } = this.lines[this.#row];
    const own = String.fromCharCode(this.#style).repeat(piece.length);
    this.lines[this.#row] = {
      text: text.slice(0, from).padEnd(from) + piece + text.slice(to),
      styles: styles.slice(0, from).padEnd(from, "\0") + own + styles.slice(to),
    };
  }

  #newLine() {
    this.#column = 0;
    if (++this.#row === this.lines.length) this.lines.push({ ...BLANK });
    if (this.lines.length > 2 * MAX_LINES) this.#trim();
  }

  #obey(command, codes) {
    const [count, last] = [codes[0] || 1, this.lines.length - 1];
    const within = (value, least, most) => Math.max(least, Math.min(most, value));
    const row = { A: this.#row - count, F: this.#row - count, B: this.#row + count }[command];
    const column = { C: this.#column + count, D: this.#column - count, G: count - 1, F: 0 }[
      command
    ];
    if (row !== undefined) {
      const top = this.lines
        .slice(-ROWS)
        .reverse()
        .findIndex((line) => line.remark);
      this.#row = within(row, Math.max(0, last + 1 - (top < 0 ? ROWS : top)), last);
    }
    if (column !== undefined) this.#column = within(column, 0, COLUMNS);
    if (command === "m") this.#style = restyled(this.#style, codes);
    if (command === "K" && codes[0] === 1) this.#replace(0, this.#column, " ".repeat(this.#column));
    else if (command === "K") this.#replace(codes[0] ? 0 : this.#column, Infinity, "");
  }

  #trim() {
    let [kept, characters] = [0, 0];
    while (kept < Math.min(MAX_LINES, this.lines.length) && characters < MAX_CHARACTERS) {
      characters += this.lines.at(-++kept).text.length;
    }
    const dropped = this.lines.splice(0, this.lines.length - kept).length;
    this.#row -= dropped;
    this.hasDropped ||= dropped > 0;
  }
}

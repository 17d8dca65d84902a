// Follows one log into a Terminal, and takes it up again wherever the stream broke.

import { rpcStream } from "../api.js";
import { sentence } from "../formatting.js";
import { Terminal } from "./terminal.js";

const TAIL_LINES = 1000;
const RETRY_MS = 2000;
// Asking again would get the same answer.
const FINAL_STATUSES = [400, 401, 403, 404];

export class LogReader {
  terminal = new Terminal();
  // One of "following", "retrying", "ended" and "refused". The last has an `error`.
  state = "following";
  error = "";
  hasSkipped = false;
  #request;
  #onChange;
  #stream = null;

  constructor(request, onChange) {
    this.#request = { ...request, follow: true, tailLines: TAIL_LINES };
    this.#onChange = onChange;
  }

  pause() {
    this.#stream?.abort();
    this.#stream = null;
  }

  async resume() {
    if (this.#stream || ["ended", "refused"].includes(this.state)) return;
    const { signal } = (this.#stream = new AbortController());
    while (!signal.aborted) {
      await this.#read(signal);
      this.#onChange();
      if (this.state !== "retrying") return;
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
  }

  async #read(signal) {
    // A log that is quiet sends nothing, so a stream that has not failed by then counts as open.
    const settled = setTimeout(() => this.#setFollowing(), RETRY_MS);
    try {
      for await (const chunk of rpcStream("WorkloadService.ReadLog", this.#request, signal)) {
        if (signal.aborted) return;
        this.#take(chunk);
        this.#setFollowing();
      }
      if (!signal.aborted) this.state = "ended";
    } catch (error) {
      if (signal.aborted) return;
      this.state = FINAL_STATUSES.includes(error.status) ? "refused" : "retrying";
      this.error = sentence(error.message);
    } finally {
      clearTimeout(settled);
    }
  }

  #setFollowing() {
    this.state = "following";
    this.#onChange();
  }

  #take({ data = "", offset = 0, attemptId, attempt, notice }) {
    const before = this.#request.attemptId;
    const bytes = Uint8Array.from(atob(data), (character) => character.charCodeAt(0));
    if (!before) this.hasSkipped = Number(offset) > 0;
    else if (before !== attemptId) this.terminal.remark(`Attempt ${attempt}`);
    if (notice) this.terminal.remark(sentence(notice));
    this.terminal.write(bytes);
    Object.assign(this.#request, { attemptId, offset: Number(offset) + bytes.length });
  }
}

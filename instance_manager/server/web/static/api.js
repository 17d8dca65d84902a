// Calls to the server. A failed one throws an Error with the server's sentence, and with `status`:
// the HTTP status, or 0 if there was no answer. A token that is refused signs the page out.

import { signOut, token } from "./session.js";

const POLL_MS = 1000;
const PATIENCE_MS = 15000;
export const NO_ANSWER = "the server does not answer";

let identity = null;
let clockOffset = 0;

// Sends "answer" whenever the server replies to anything, even with a refusal.
export const server = new EventTarget();

// In seconds. Ages and deadlines use it, as the viewer's own clock may be wrong.
export const serverNow = () => Date.now() / 1000 + clockOffset;

// A promise of the token's `{name, role}`. An answer is kept, and a failure is not.
export function me() {
  identity ??= getJson("whoami").catch((error) => {
    identity = null;
    throw error;
  });
  return identity;
}

export const failure = (status, text) => Object.assign(new Error(text.trim()), { status });

// An abort by the caller stays an AbortError.
async function reaching(promise) {
  try {
    return await promise;
  } catch (error) {
    throw error.name === "AbortError" ? error : failure(0, NO_ANSWER);
  }
}

function setClock(reply) {
  // The header counts whole seconds, so small differences are only its rounding.
  const offset = (Date.parse(reply.headers.get("Date")) + 500 - Date.now()) / 1000;
  if (Math.abs(offset - clockOffset) > 2) clockOffset = offset;
}

async function send(path, { headers, ...options }) {
  headers = { Authorization: `Bearer ${token()}`, ...headers };
  // A relative path also works behind a proxy that adds a prefix.
  const reply = await reaching(fetch(path.replace(/^\//, ""), { headers, ...options }));
  server.dispatchEvent(new Event("answer"));
  setClock(reply);
  if (reply.ok || reply.status === 304) return reply;
  // A proxy in between may answer with a page of its own.
  const isOurs = reply.headers.get("Content-Type")?.startsWith("text/plain");
  const text = (isOurs && (await reaching(reply.text()))) || NO_ANSWER;
  if (reply.status === 401) signOut(text);
  throw failure(reply.status, text);
}

const limited = (signal) =>
  AbortSignal.any([AbortSignal.timeout(PATIENCE_MS), signal].filter(Boolean));

export async function getJson(path, signal) {
  return reaching((await send(path, { signal: limited(signal) })).json());
}

// Gives `{value, tag}`, or null if the document still has the given tag.
export async function getChanged(path, tag) {
  const reply = await send(path, { headers: { "If-None-Match": tag }, signal: limited() });
  if (reply.status === 304) return null;
  return { value: await reaching(reply.json()), tag: reply.headers.get("ETag") ?? "" };
}

function post(method, request, signal) {
  const headers = { "Content-Type": "application/json" };
  return send(`rpc/${method}`, { method: "POST", headers, body: JSON.stringify(request), signal });
}

// `method` is such as "WorkloadService.GetWorkload".
export async function rpc(method, request, signal) {
  return reaching((await post(method, request, limited(signal))).json());
}

// Yields each message of a streamed reply. It has no time limit, as a log may be quiet for long.
export async function* rpcStream(method, request, signal) {
  const reply = await post(method, request, signal);
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  try {
    for (;;) {
      const { value, done } = await reaching(reader.read());
      const lines = (unfinished + (done ? "\n" : value)).split("\n");
      unfinished = lines.pop();
      for (const line of lines.filter(Boolean)) {
        const message = JSON.parse(line);
        if (message.error) throw failure(reply.status, message.error);
        yield message;
      }
      if (done) return;
    }
  } finally {
    reader.cancel().catch(() => {}); // It rejects if the stream has already failed.
  }
}

// Calls `work` now, and a second after each call ends, until `signal` aborts. A call to the server
// that fails is simply made again: `work` catches the errors that it wants to show.
export async function poll(work, signal) {
  while (!signal?.aborted) {
    try {
      // A tab that nobody sees costs the server nothing.
      if (!document.hidden) await work();
    } catch (error) {
      if (error.status === undefined && error.name !== "AbortError") reportError(error);
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

// The filter, for what the page holds. The server applies the same words to the lists of work.

const TAGGED = /^(owner|project|pool|node|model|label|is):/;
const ID = /^\d+(_\d+)?$/;
const MODEL_WORDS = 8;

export const wordsOf = (query) => query.toLowerCase().split(/\s+/).filter(Boolean);

const joined = (parts) => parts.filter(Boolean).join("\n").toLowerCase();

// What can be found of a thing: `tags`, such as "owner:nlp", and workloads' `ids` are found whole,
// and `texts` by any part. An array's id finds its members.
export function searchable({ tags = [], ids = [], texts = [] }) {
  const whole = [...tags, ...ids.flatMap((id) => [id, id.split("_")[0]])];
  return { whole: `\n${joined(whole)}\n`, text: joined(texts) };
}

const squashed = (text) => text.replace(/[^a-z0-9]/gi, "");

// A model is found by whole words of its name: "rtx4090" finds "GeForce RTX 4090", and "a10" does
// not find "A100".
export function modelTags(model) {
  const words = model.match(/[a-z0-9]+/gi)?.slice(0, MODEL_WORDS) ?? [];
  const runsFrom = (start) => words.slice(start).map((_, n) => words.slice(start, start + n + 1));
  return words.flatMap((_, start) => runsFrom(start)).map((run) => `model:${run.join("")}`);
}

function testOf(word) {
  if (word.match(TAGGED)?.[0] === word) return () => true; // It is still being typed.
  if (word.startsWith("model:")) word = `model:${squashed(word.slice("model:".length))}`;
  if (TAGGED.test(word) || ID.test(word)) return ({ whole }) => whole.includes(`\n${word}\n`);
  return ({ text }) => text.includes(word);
}

// Returns a test of what `searchable` made. Every word must be found.
export function matcher(query) {
  const tests = wordsOf(query).map(testOf);
  return (thing) => tests.every((test) => test(thing));
}

// The filter: every word must be found. One such as `owner:nlp` must be found whole.

const TAGGED = /^(owner|pool|is):/;

export const searchable = (...parts) => ` ${parts.flat().filter(Boolean).join(" ").toLowerCase()} `;

// Returns a test of what `searchable` made. `tags` are those that the things in question have:
// a word with another is passed over, so that `is:free` does not empty the queue.
export function matcher(query, tags) {
  const needles = query
    .toLowerCase()
    .split(/\s+/)
    .filter((word) => word && (!TAGGED.test(word) || tags.includes(word.split(":")[0])))
    .map((word) => (TAGGED.test(word) ? ` ${word} ` : word));
  return (text) => needles.every((needle) => text.includes(needle));
}

// How numbers and times read.

const numbers = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const clock = new Intl.DateTimeFormat("sv", { dateStyle: "short", timeStyle: "medium" });

export const number = (value) => numbers.format(value);
export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const percent = (value) => `${Math.round(value)}%`;
export const listed = (...parts) => parts.filter(Boolean).join(" · ");
export const naturally = new Intl.Collator("en", { numeric: true }).compare;

// Swedish is the way to ask for ISO order in local time.
export const moment = (seconds) => clock.format(seconds * 1000);
export const minute = (seconds) => moment(seconds).slice(0, -3);

export function size(bytes) {
  const mebibytes = bytes / 2 ** 20;
  return mebibytes < 1024 ? `${number(mebibytes)} MiB` : `${number(mebibytes / 1024)} GiB`;
}

export function age(seconds) {
  const minutes = Math.floor(seconds / 60);
  if (minutes < 1) return "<1m";
  if (minutes < 60) return `${minutes}m`;
  const hours = Math.floor(minutes / 60);
  return hours < 48 ? `${hours}h ${minutes % 60}m` : `${Math.floor(hours / 24)}d`;
}

// The server's messages begin in lower case, and have no full stop.
export const sentence = (text) => `${text.charAt(0).toUpperCase()}${text.slice(1).trimEnd()}.`;

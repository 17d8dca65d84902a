// Periods of whole days in the viewer's time zone. A day is a string, YYYY-MM-DD.

import { moment } from "../formatting.js";

export const dayOf = (seconds) => moment(seconds).slice(0, 10);

// By the calendar, as not every day has 24 hours.
export function midnight(day, daysLater = 0) {
  const [year, month, date] = day.split("-").map(Number);
  return new Date(year, month - 1, date + daysLater).getTime() / 1000;
}

const shifted = (day, days) => dayOf(midnight(day, days));
const monthStart = (day) => `${day.slice(0, 8)}01`;
const lastDays = (count) => (today) => [shifted(today, 1 - count), today];

// Each gives its first and last day.
export const PERIODS = {
  "Last 7 days": lastDays(7),
  "Last 30 days": lastDays(30),
  "This month": (today) => [monthStart(today), today],
  "Last month": (today) => {
    const last = shifted(monthStart(today), -1);
    return [monthStart(last), last];
  },
  "Last 90 days": lastDays(90),
  "Last 365 days": lastDays(365),
};

export const dayCount = (first, last) => Math.round((midnight(last) - midnight(first)) / 86400) + 1;

export const daysOf = (first, last) =>
  Array.from({ length: dayCount(first, last) }, (_, later) => shifted(first, later));

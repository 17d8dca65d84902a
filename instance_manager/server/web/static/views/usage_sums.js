// Adding up the rows of a UsageReport. A sum is null if none of its terms is known.

const HOUR = 3600;

function sum(rows, field, unit) {
  const known = rows.filter((row) => field in row);
  return known.length ? known.reduce((total, row) => total + row[field], 0) / unit : null;
}

export const gpuHours = (rows) => ({
  held: sum(rows, "heldGpuSeconds", HOUR) ?? 0,
  measured: sum(rows, "measuredGpuSeconds", HOUR) ?? 0,
  busy: sum(rows, "busyGpuSeconds", HOUR),
});

export const machineHours = (rows) => ({
  hours: sum(rows, "machineSeconds", HOUR) ?? 0,
  cost: sum(rows, "cost", 1),
  isAllPriced: rows.every((row) => row.pricedMachineSeconds > row.machineSeconds - 1),
});

// One entry for each value of `field`, which it has as its `name`.
export function totalsBy(rows, field, total) {
  const groups = Map.groupBy(rows, (row) => row[field] ?? "");
  return [...groups].map(([name, own]) => ({ name, ...total(own) }));
}

export const mostHeldFirst = (totals) => totals.toSorted((a, b) => b.held - a.held);

export function hoursEachDay(rows, days) {
  const byDay = Map.groupBy(rows, (row) => row.day);
  return days.map((day) => gpuHours(byDay.get(day) ?? []));
}

// Enough digits that a short job does not read as nothing.
const [coarse, fine] = [
  { minimumFractionDigits: 1, maximumFractionDigits: 1 },
  { maximumSignificantDigits: 2 },
].map((digits) => new Intl.NumberFormat("en", digits));

export function hours(value) {
  if (value === null) return "unknown";
  return (value && value < 1 ? fine : coarse).format(value);
}

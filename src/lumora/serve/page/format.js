// Numbers and times, as the reader's locale writes them.

const whole = new Intl.NumberFormat(undefined, { maximumFractionDigits: 0 });
const threeDigits = new Intl.NumberFormat(undefined, { maximumSignificantDigits: 3 });
const short = new Intl.NumberFormat(undefined, {
  notation: "compact",
  maximumSignificantDigits: 3,
});
const money = new Intl.NumberFormat(undefined, {
  minimumFractionDigits: 2,
  maximumFractionDigits: 2,
});

export const count = (value) => whole.format(value);
export const amount = (value) => (value < 100 ? threeDigits : whole).format(value);
export const compact = (value) => short.format(value);
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

/** A request can cost far less than a hundredth, which must not read as free. */
export const cost = (value) => (value < 1 ? threeDigits : money).format(value);

export function bytes(value) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), units.length - 1);
  return `${amount(value / 1024 ** power)} ${units[power]}`;
}

export function time(seconds, options = { dateStyle: "medium", timeStyle: "short" }) {
  return new Date(seconds * 1000).toLocaleString(undefined, options);
}

// Writes and reads JSON. A value that would be changed or dropped on the way is an error.

import { randomUUID } from "node:crypto";

/**
 * `JSON` in Node 20 can neither write nor read a number's own digits. So they pass through it as a
 * string that starts with this mark, which no payload holds.
 */
const MARK = randomUUID();
const MARKED = new RegExp(`"${MARK}(-?\\d+)"`, "g");
const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*/g;
/** The kinds of object whose whole content `JSON.stringify` sees. */
const WRITABLE = new Set(["Object", "Array", "Null", "Number", "String", "Boolean"]);
const PRIVATE_NAME = /[\s;{}]#[\p{ID_Start}$_]/u;

function prototypes(value: unknown): object[] {
  const prototype = Object.getPrototypeOf(value) as object | null;
  return prototype ? [prototype, ...prototypes(prototype)] : [];
}

/** A built-in class such as `Map` keeps its content apart from any fields that it is given. */
const isOpaque = ({ constructor }: object): boolean =>
  /\[native code\]\s*\}$/.test(String(constructor)) && !WRITABLE.has(constructor.name);

/** Whether the prototype gives an object content that is not in the object's own fields. */
const addsContent = (prototype: object): boolean =>
  PRIVATE_NAME.test(String(prototype.constructor)) ||
  Object.entries(Object.getOwnPropertyDescriptors(prototype)).some(
    ([name, field]) => name !== "__proto__" && typeof field.value !== "function",
  );

/** What the value is, if JSON cannot hold it. `given` is the value before its `toJSON`. */
function unwritable(value: unknown, given: unknown, holder: unknown): string | undefined {
  // An invalid date, also of a date library, has NaN for its value and null for its JSON.
  const primitive = typeof given?.valueOf === "function" ? given.valueOf() : given;
  for (const each of [primitive, value])
    if (typeof each === "number" && !Number.isFinite(each))
      return given instanceof Date ? "an invalid Date" : String(each);
  if (value === undefined) {
    if (given !== undefined) return "an object whose toJSON gives undefined";
    // A property that is undefined is absent, but an item of an array would become null.
    return Array.isArray(holder) ? "undefined" : undefined;
  }
  if (given instanceof Uint8Array) return "bytes";
  if (typeof value === "bigint") return undefined;
  const kind = Object.prototype.toString.call(value).slice("[object ".length, -1);
  if (kind !== "Object" && WRITABLE.has(kind)) return undefined;
  const hasFields = Object.keys(value as object).length > 0;
  // Any class can name its own kind, with `Symbol.toStringTag`.
  if (kind !== "Object")
    return hasFields && !prototypes(value).some(isOpaque) ? undefined : `of type ${kind}`;
  return hasFields || !prototypes(value).some(addsContent)
    ? undefined
    : "an object with only private or inherited fields";
}

export function encode(body: unknown): string {
  function check(this: Record<string, unknown>, key: string, value: unknown): unknown {
    if (typeof value === "string") return value;
    const what = unwritable(value, this[key], this);
    if (what) {
      const place = Array.isArray(this) ? `item ${key} of an array` : key;
      throw new TypeError(`${place} is ${what}, which cannot be sent as JSON`);
    }
    return typeof value === "bigint" ? `${MARK}${value}` : value;
  }
  return JSON.stringify(body, check).replace(MARKED, "$1");
}

const isWhole = (digits: string): boolean => /^-?\d+$/.test(digits);

/** The digits of a number, without sign, point, exponent, or zeros at either end. */
const significant = (digits: string): string =>
  /[1-9](?:\d*[1-9])?/.exec(digits.replace(/e.*|\./gi, ""))?.[0] ?? "";

function isRounded(digits: string): boolean {
  if (isWhole(digits)) return !Number.isSafeInteger(Number(digits));
  return significant(digits) !== significant(String(Number(digits)));
}

/** As `JSON.parse`, but a number that it would round is a `bigint` if whole, and otherwise text. */
export function parseExactly(text: string): unknown {
  const marked = text.replace(STRING_OR_NUMBER, (token) =>
    !token.startsWith('"') && isRounded(token) ? `"${MARK}${token}"` : token,
  );
  return JSON.parse(marked, (_, value: unknown) => {
    if (typeof value !== "string" || !value.startsWith(MARK)) return value;
    const digits = value.slice(MARK.length);
    return isWhole(digits) ? BigInt(digits) : digits;
  });
}

/** Adds the property `exact`, which is made on first use and is left out of JSON and of copies. */
export function withExact<Plain extends object, Exact>(
  plain: Plain,
  make: () => Exact,
): Plain & { readonly exact: Exact } {
  let exact: Exact | undefined;
  const get = () => (exact ??= make());
  return Object.defineProperty(plain, "exact", { get }) as Plain & { exact: Exact };
}

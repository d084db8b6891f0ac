// Where the gateway is, and how to log in. No error quotes the URL, which may hold a password.

import { unescape } from "node:querystring";

export interface Address {
  /** Ends in a slash, and has no login. */
  url: string;
  authorization?: string;
}

export function address(text: string, key: string): Address {
  if (!/^https?:\/\//i.test(text))
    throw new TypeError("the gateway's URL must start with http:// or https://");
  if (/[^ -~]/.test(key)) throw new TypeError("the API key holds a character that no key has");
  if (!URL.canParse(text) || /[?#]/.test(text) || new URL(text).pathname.includes("@"))
    throw new TypeError(
      "the gateway's URL must have a valid host and port, and no query; " +
        "percent-encode any / ? # or @ in a login",
    );
  const { origin, pathname, username, password } = new URL(text);
  const url = origin + pathname.replace(/\/*$/, "/");
  if (!username && !password) return { url, authorization: key ? `Bearer ${key}` : undefined };
  if (key)
    throw new TypeError("give a login in the URL or an API key, not both: they use one header");
  const login = Buffer.from(unescape(`${username}:${password}`)).toString("base64");
  return { url, authorization: `Basic ${login}` };
}

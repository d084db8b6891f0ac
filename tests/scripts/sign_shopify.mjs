// Prints the signature that Shopify's own library gives a body.
import "@shopify/shopify-api/adapters/node";
import { createSHA256HMAC } from "@shopify/shopify-api/runtime";

console.log(await createSHA256HMAC(...process.argv.slice(2)));

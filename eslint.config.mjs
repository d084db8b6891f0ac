import js from "@eslint/js";
import globals from "globals";
import typescript from "typescript-eslint";

export default [
  { ignores: ["target", ".dev", "clients/typescript/dist"] },
  js.configs.recommended,
  ...typescript.configs.recommended.map((rules) => ({ ...rules, files: ["**/*.ts"] })),
  { languageOptions: { globals: { ...globals.node, ...globals.browser } } },
];

// The paths are relative to the repository's root, where `check` runs ESLint.

import js from "@eslint/js";
import { defineConfig } from "eslint/config";
import globals from "globals";

export default defineConfig(
  js.configs.recommended,
  { languageOptions: { globals: globals.browser }, rules: { eqeqeq: "error", "prefer-const": "error" } },
  { files: ["tests/**", "benches/**"], languageOptions: { globals: globals.node } },
);

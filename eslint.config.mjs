import js from "@eslint/js";
import globals from "globals";

export default [
  js.configs.recommended,
  {
    languageOptions: { sourceType: "script", globals: { ...globals.browser, OpenSeadragon: "readonly" } },
    rules: {
      "no-redeclare": ["error", { builtinGlobals: false }],
      "no-unused-expressions": "error",
      "no-unused-vars": ["error", { vars: "local" }],
      "one-var": ["error", "never"],
    },
  },
];

"""Pure prompt logic: sections, templates, presets and the cache layout."""

import load, { mount } from "./vramscope.js";

await load();
mount(document.body);

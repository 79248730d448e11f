// The wasm interface, which the server extension serves. Its side of these types is web/src/lab.rs.

import { URLExt } from "@jupyterlab/coreutils";
import type { ServerConnection } from "@jupyterlab/services";

/** What the interface asks of JupyterLab. */
export interface Lab {
  showStatus(text: string, level: string, title: string): void;
  showNotebook(kernel: string): void;
  showCell(id: string | undefined, count: number | undefined): void;
  firstLine(id: string | undefined, count: number | undefined): string | undefined;
}

/** What JupyterLab tells the interface. */
export interface LabState {
  /** Notebooks by their paths, and consoles by their tabs. */
  notebooks: { kernel: string; name: string }[];
  active: { kernel: string | null; name: string } | null;
  is_visible: boolean;
  is_dark: boolean;
  warning_percent: number;
  danger_percent: number;
}

export interface Sidebar {
  show(state: string): void;
  /** As JSON: each action that is a button, with its label. */
  actions(): string;
  press(action: string): void;
}

interface Module {
  default(): Promise<unknown>;
  mount_sidebar(element: HTMLElement, base: string, token: string, lab: Lab): Sidebar;
}

const STYLES = ["frame.css", "views.css", "actions.css", "charts.css", "sidebar.css"];

export function dashboardUrl(server: ServerConnection.ISettings): string {
  return `${URLExt.join(server.baseUrl, "vramscope")}/`;
}

/** A shadow root keeps Jupyter's styles out, and these in. Jupyter's colour variables still reach it. */
export async function mount(node: HTMLElement, server: ServerConnection.ISettings, lab: Lab): Promise<Sidebar> {
  const base = dashboardUrl(server);
  const module = (await import(/* webpackIgnore: true */ `${base}vramscope.js`)) as Module;
  await module.default();
  const links = STYLES.map((name) => Object.assign(document.createElement("link"), { rel: "stylesheet", href: base + name }));
  const element = document.createElement("div");
  node.attachShadow({ mode: "open" }).append(...links, element);
  return module.mount_sidebar(element, base, server.token, lab);
}

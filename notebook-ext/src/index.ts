// The JupyterLab plugin. It tells the wasm interface what is open, and draws nothing of its own.

import { ILayoutRestorer, type JupyterFrontEnd, type JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette, IThemeManager, Notification } from "@jupyterlab/apputils";
import { INotebookTracker, type NotebookPanel } from "@jupyterlab/notebook";
import { ISettingRegistry } from "@jupyterlab/settingregistry";
import { IStatusBar } from "@jupyterlab/statusbar";

import { firstLine, reveal } from "./cells";
import { Kernels } from "./kernels";
import { dashboardUrl, type Lab, mount, type LabState } from "./page";
import { Panel, Status } from "./widgets";

const ID = "vramscope:plugin";

function activate(
  app: JupyterFrontEnd,
  notebooks: INotebookTracker,
  registry: ISettingRegistry,
  restorer: ILayoutRestorer | null,
  palette: ICommandPalette | null,
  statusBar: IStatusBar | null,
  themes: IThemeManager | null,
): void {
  const { serverSettings } = app.serviceManager;
  const kernels = new Kernels(app);
  // A console's cells are no notebook's, whatever their numbers.
  const notebook = (): NotebookPanel | undefined => notebooks.find((one) => one === kernels.active);
  const panel = new Panel();
  app.shell.add(panel, "right", { rank: 300 });
  restorer?.add(panel, panel.id);
  const open = (): void => {
    app.shell.activateById(panel.id);
  };
  const command = (name: string, label: string, execute: () => void, isEnabled = (): boolean => true): void => {
    app.commands.addCommand(`vramscope:${name}`, { label: `GPU Memory: ${label}`, execute, isEnabled });
    palette?.addItem({ command: `vramscope:${name}`, category: "vramscope" });
  };
  command("show", "Show", open);
  command("dashboard", "Open the Dashboard", () => window.open(dashboardUrl(serverSettings), "_blank", "noopener"));

  const status = new Status(open);
  const lab: Lab = {
    showStatus: (text, level, title) => {
      status.set(text, level, title);
    },
    showNotebook: (kernel) => {
      kernels.open(kernel);
    },
    showCell: (id, count) => {
      const current = notebook();
      if (current && reveal(current, id, count)) {
        app.shell.activateById(current.id);
      } else if (current) {
        Notification.info("That cell is no longer in this notebook.", { autoClose: 4000 });
      }
    },
    firstLine: (id, count) => {
      const current = notebook();
      return current && firstLine(current, id, count);
    },
  };

  const connect = async (): Promise<void> => {
    const [sidebar, settings] = await Promise.all([mount(panel.node, serverSettings, lab), registry.load(ID)]);
    let shown: unknown;
    const tell = (): void => {
      if (shown !== kernels.active) {
        shown = kernels.active;
        panel.node.scrollTop = 0;
      }
      const state: LabState = {
        ...kernels.state(),
        is_visible: panel.isVisible,
        is_dark: document.body.dataset.jpThemeLight === "false",
        warning_percent: settings.composite.warningPercent as number,
        danger_percent: settings.composite.dangerPercent as number,
      };
      sidebar.show(JSON.stringify(state));
    };
    panel.onToggle = kernels.onChange = tell;
    settings.changed.connect(tell);
    themes?.themeChanged.connect(tell);
    tell();

    statusBar?.registerStatusItem(ID, {
      item: status,
      align: "left",
      rank: 3,
      isActive: () => settings.composite.showStatus === true,
      activeStateChanged: settings.changed as never,
    });
    for (const [action, label] of JSON.parse(sidebar.actions()) as [string, string][]) {
      const press = (): void => {
        open();
        sidebar.press(action);
      };
      command(action, label, press, () => Boolean(kernels.state().active?.kernel));
    }
  };
  // Not awaited: JupyterLab's start does not wait for the interface to load.
  void app.restored.then(connect).catch((error: unknown) => {
    const fix = "Check that `jupyter server extension list` has vramscope_jupyter, and restart Jupyter.";
    panel.explain(`vramscope could not be loaded. ${fix} (${String(error)})`);
  });
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: ID,
  description: "Shows a notebook's GPU memory in the sidebar",
  autoStart: true,
  requires: [INotebookTracker, ISettingRegistry],
  optional: [ILayoutRestorer, ICommandPalette, IStatusBar, IThemeManager],
  activate,
};

export default plugin;

// Drives a server over stdio with the TypeScript SDK's client, and prints what it saw as JSON.
// Usage: node scenarios.mjs SCENARIO MODE FORM_CONTENT COMMAND...

import { Client } from "@modelcontextprotocol/client";
import { TasksClientExtension } from "@modelcontextprotocol/client/ext/tasks";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";

const [scenario, mode, content, command, ...args] = process.argv.slice(2);
const accepted = { action: "accept", content: JSON.parse(content) };
const quickly = { pollIntervalMs: 20 };

async function connected(extensions, use) {
  const client = new Client(
    { name: "test", version: "1" },
    { capabilities: { elicitation: { form: {} } }, versionNegotiation: { mode }, extensions },
  );
  const forms = [];
  client.setRequestHandler("elicitation/create", async ({ params }) => {
    forms.push(params.message);
    return accepted;
  });
  await client.connect(new StdioClientTransport({ command, args, env: process.env }));
  try {
    await client.listTools(); // The client now checks each result against its output schema.
    return await use(client, forms);
  } finally {
    await client.close();
  }
}

function withTasks(use) {
  const tasks = new TasksClientExtension();
  return connected([tasks], (client) => use(tasks, client));
}

async function start(tasks, name) {
  return (await tasks.callTool({ name: `start_${name}`, arguments: {} })).task.taskId;
}

const scenarios = {
  async tasks() {
    const before = await withTasks(async (tasks, client) => {
      const failed = await tasks.waitFor(await start(tasks, "fail"), quickly);
      const endless = await start(tasks, "endless");
      await tasks.cancel(endless);
      const cancelled = await tasks.waitFor(endless, quickly);
      let asking = await tasks.get(await start(tasks, "order"));
      while (asking.status === "working") asking = await tasks.get(asking.taskId);
      return { extensions: client.getServerCapabilities().extensions, failed, cancelled, asking };
    });
    // Another server takes the response to the first one's form.
    const { taskId, inputRequests } = before.asking;
    const done = await withTasks(async (tasks) => {
      await tasks.update(taskId, { [Object.keys(inputRequests)[0]]: accepted });
      return tasks.waitFor(taskId, quickly);
    });
    return { ...before, done };
  },

  tools: () =>
    connected([], async (client, forms) => {
      const progress = [];
      const onprogress = ({ message }) => progress.push(message);
      const call = async (name, given) =>
        (await client.callTool({ name, arguments: given }, { onprogress })).structuredContent;
      const { task } = await call("start_order", {});
      const done = await call("wait_for_task", { task });
      const { tasks } = await call("list_tasks", {});
      return { done, tasks, forms, progress };
    }),
};

console.log(JSON.stringify(await scenarios[scenario]()));

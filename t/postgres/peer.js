// An application on Node's `pg`. Each line of input is a query with its parameters, as JSON.
// Each line of output has the notifications that arrived up to that query's end.

const { createInterface } = require("node:readline");
const { Client } = require("pg");

async function main() {
  const client = new Client({ connectionString: process.argv[2] });
  const heard = [];
  client.on("notification", ({ channel, payload }) => heard.push([channel, payload]));
  await client.connect();
  for await (const line of createInterface({ input: process.stdin })) {
    await client.query(...JSON.parse(line));
    console.log(JSON.stringify(heard.splice(0)));
  }
  await client.end();
}

main();

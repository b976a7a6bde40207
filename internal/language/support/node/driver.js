// The Node driver. It is loaded by --require, before the main file is resolved.
'use strict';
const fs = require('fs');
const os = require('os');

const CONTROL = 3;

function read(size) {
  const data = Buffer.allocUnsafe(size);
  for (let have = 0; have < size; ) {
    let count;
    try {
      count = fs.readSync(CONTROL, data, have, size - have);
    } catch (error) {
      if (error.code === 'EINTR') continue;
      throw error;
    }
    if (count === 0) process.exit(0);
    have += count;
  }
  return data.toString();
}

// Waits for a request, sets its variables, and returns its arguments and its code.
function receive() {
  const fields = read(Number(read(10))).split('\0');
  const [argc, envc] = fields.splice(0, 2).map(Number);
  const args = fields.splice(0, argc);
  for (const variable of fields.splice(0, envc)) {
    const at = variable.indexOf('=');
    process.env[variable.slice(0, at)] = variable.slice(at + 1);
  }
  return { args, code: fields.join('\0') };
}

// Node counts the host's cores, and programs size their pools by that.
function showCPULimit() {
  const limit = Number(process.env.OMP_NUM_THREADS);
  if (!(limit >= 1)) return;
  const { cpus, availableParallelism } = os;
  os.cpus = () => cpus().slice(0, limit);
  if (availableParallelism) os.availableParallelism = () => Math.min(availableParallelism(), limit);
}

// Does now what nearly every program would have Node do later.
function warmUp() {
  require('net');
  if (process.argv[1].endsWith('.ts')) require('module').stripTypeScriptTypes?.('enum A { B }', { mode: 'transform' });
}

function hold() {
  const directory = process.env.SANDBOXD_AHEAD;
  delete process.env.SANDBOXD_AHEAD;
  warmUp();
  process.argv.push(...receive().args);
  fs.closeSync(CONTROL);
  process.chdir(directory);
}

showCPULimit();
if (process.execArgv[1] === __filename) {
  process.execArgv.splice(0, 2);
  delete require.cache[__filename];
}
if (process.env.SANDBOXD_AHEAD) hold();

module.exports = { CONTROL, receive };

// Runs one piece of code after another in the same scope, and answers each with one byte: its exit code.
'use strict';
const fs = require('fs');
const util = require('util');
const vm = require('vm');
const { CONTROL, receive } = require('./driver.js');

// V8's own REPL mode allows a top-level await, and declaring a name again.
const session = new (require('inspector').Session)();
session.connect();

const handOver = Symbol.for('sandboxd.value');
const post = (method, params) =>
  new Promise((resolve, reject) => session.post(method, params, (error, reply) => (error ? reject(error) : resolve(reply))));

// Turns the inspector's description of a value back into the value. It is boxed, as it may be a promise.
async function fetchValue({ objectId, value, unserializableValue }) {
  if (!objectId) return { value: unserializableValue ? vm.runInThisContext(unserializableValue) : value };
  const functionDeclaration = `function () { 'use strict'; globalThis[Symbol.for('sandboxd.value')] = this; }`;
  await post('Runtime.callFunctionOn', { objectId, functionDeclaration });
  const box = { value: globalThis[handOver] };
  delete globalThis[handOver];
  return box;
}

// A script may not hold import statements, so those that lead the code become awaited calls.
function rewriteImports(code) {
  const statement = /((?:\s|\/\/.*\n)*)import\s*(?:([\w$*{][^'";()]*?)\s*from\s*)?(['"][^'"\n]+['"])[ \t]*;?/y;
  let head = '';
  let end = 0;
  for (let match; (match = statement.exec(code)); end = statement.lastIndex) {
    const [, before, clause = '', from] = match;
    const first = clause.match(/^[\w$]+/);
    const all = clause.match(/\*\s*as\s+([\w$]+)/);
    const named = clause.match(/\{[^}]*\}/);
    const targets = [first && `{ default: ${first[0]} }`, all?.[1], named?.[0].replace(/\s+as\s+/g, ': ')].filter(Boolean);
    head += before + (targets.map((target) => `let ${target} = await import(${from});`).join('') || `void await import(${from});`);
  }
  return head + code.slice(end);
}

// Nor has the inspector's code a module for import() to start from, so it gets a function that has.
function rewriteImportCalls(code) {
  const token = /(["'])(?:\\.|(?!\1)[^\\\n])*\1|`(?:\\.|[^\\`])*`|\/\/[^\n]*|\/\*.*?\*\/|(?<![\w$.])import(?=\s*\()/gs;
  return code.replace(token, (text) => (text === 'import' ? '$import' : text));
}

function provideLoaders() {
  const Module = require('module');
  const here = new Module(`${process.cwd()}/repl.js`);
  here._compile('exports.load = (name, options) => import(name, options)', here.id);
  Object.defineProperty(globalThis, '$import', { value: here.exports.load });
  globalThis.require = Module.createRequire(here.id);
}

function report(error) {
  const text = util.inspect(error).replace(/\n\s+at .*(node:(inspector|vm|internal)|\/\.sandboxd\/|evalmachine|new Promise).*?(?= \{$|$)/gm, '');
  process.stderr.write(`Uncaught ${text}\n`);
}

async function execute(code, name) {
  const params = { expression: `${rewriteImportCalls(rewriteImports(code))}\n//# sourceURL=${name}`, replMode: true, objectGroup: name };
  // Only code that vm started can be broken off by a signal.
  const start = vm.runInNewContext('start()', { start: () => post('Runtime.evaluate', params) }, { breakOnSigint: true });
  const { result, exceptionDetails } = await start;
  const { value } = await fetchValue(exceptionDetails?.exception ?? result);
  session.post('Runtime.releaseObjectGroup', { objectGroup: name });
  if (exceptionDetails) throw value;
  if (value !== undefined) process.stdout.write(`${util.inspect(value)}\n`);
}

async function serve() {
  let interrupt = () => {};
  process.on('SIGINT', () => interrupt(new Error('Interrupted')));
  process.on('uncaughtException', report);
  process.on('unhandledRejection', report);
  process.argv.length = 1;
  provideLoaders();
  setInterval(() => {}, 2 ** 30); // a promise that never settles must not end the process

  for (let count = 1; ; count++) {
    const { code } = receive();
    let status = 0;
    try {
      await Promise.race([new Promise((_, reject) => (interrupt = reject)), execute(code, `call-${count}`)]);
    } catch (error) {
      report(error);
      status = 1;
    }
    await new Promise(setImmediate); // lets what is already due print its output
    for (const stream of [process.stdout, process.stderr]) {
      if (stream.writableLength) await new Promise((flushed) => stream.write('', flushed));
    }
    fs.writeSync(CONTROL, Buffer.of(status));
  }
}

serve();

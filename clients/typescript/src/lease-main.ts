// The program of the thread that `LeaseThread` starts.

import { parentPort } from "node:worker_threads";
import { serveLeases } from "./lease-server.js";

parentPort?.once("message", ({ port, settings }) => serveLeases(port, settings));
parentPort?.postMessage("loaded");

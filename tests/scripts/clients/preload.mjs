// Fails in a second thread, as a preload that opens a port does.
import { isMainThread } from "node:worker_threads";

if (!isMainThread) throw new Error("preloaded twice");

// One call of a handler, and whether it has been told to stop.

/** If any lease of a call is lost, the handler may stop early, so none of its results counts. */
export class Call {
  /** The handler has ended, so nothing more can join its acks. */
  hasEnded = false;
  // Made on first use, because it costs more than the rest of an event.
  #controller?: AbortController;
  #abortReason?: Error;

  get signal(): AbortSignal {
    this.#controller ??= new AbortController();
    if (this.#abortReason) this.#controller.abort(this.#abortReason);
    return this.#controller.signal;
  }

  /** Whether a lease is lost or the worker is cancelled, even if the handler never read `signal`. */
  get isAborted(): boolean {
    return this.#abortReason !== undefined;
  }

  abort(reason: Error): void {
    this.#abortReason ??= reason;
    this.#controller?.abort(reason);
  }
}

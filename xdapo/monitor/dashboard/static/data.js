// Gets the page's data, from the server or from the saved page itself.

const saved = JSON.parse($("saved").textContent); // the answers by address; null on the live page
const loads = new Map(); // by slot

const fileOf = (run, kind, step) => `${run.index}/${kind}-${String(step).padStart(6, "0")}`;
const isLoading = () => [...loads.values()].some((entry) => entry.isPending);

async function get(address, signal) {
  if (saved) return saved[address.split("?")[0]] ?? null;
  const response = await fetch(`api/${address}`, { signal });
  return response.ok ? response.json() : null;
}

// Returns the answer for an address: undefined until it has come, when the page is drawn again,
// and null if there is none. A slot holds one address, so a late answer never shows under another.
// A new stamp asks again, and the older answer stands meanwhile.
function load(slot, address, stamp) {
  if (saved) return saved[address.split("?")[0]] ?? null;
  if (loads.get(slot)?.address !== address) loads.set(slot, { address, stamp: null });
  const entry = loads.get(slot);
  if (!entry.isPending && entry.stamp !== stamp) {
    Object.assign(entry, { stamp, isPending: true });
    get(address).then(
      (value) => {
        Object.assign(entry, { value, isPending: false });
        draw();
      },
      () => Object.assign(entry, { stamp: null, isPending: false }), // the next poll tries again
    );
  }
  return entry.value;
}

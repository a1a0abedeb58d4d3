// Put this file beside scrapy.cfg, set CONVOY_STORE, and on every machine:
//   SPIDER=books RUN=books-january pm2 start ecosystem.config.js
const { SPIDER, RUN } = process.env;
if (!SPIDER || !RUN) throw new Error("Set SPIDER and RUN.");

// pm2 takes death by a signal for exit status 0, and would not start again. A shell reports it.
const shell = `"$@" & trap 'kill $!; wait $!' INT TERM; wait $!`;

module.exports = {
  apps: [
    {
      name: `convoy-${RUN}`,
      cwd: __dirname,
      script: "/bin/sh",
      interpreter: "none",
      args: ["-c", shell, "sh", ".venv/bin/convoy", "crawl", SPIDER, "--run", RUN, "-w", "2"],
      stop_exit_codes: [0, 1, 3],
      restart_delay: 5000,
      // Signal only the command, which stops its workers.
      treekill: false,
      kill_timeout: 60000,
    },
  ],
};

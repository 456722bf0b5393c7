// fetch.mjs URL: prints what is at URL, or fails. It knows of no proxy and no CA.
const answer = await fetch(process.argv[2]);
console.log(await answer.text());
process.exitCode = answer.ok ? 0 : 1;

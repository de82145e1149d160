"""The dashboard: a web page of one or more runs, built only from the files in their folders.

Read `server.py` first: it maps each request of the page to a function of the other modules.
`snapshot.py` saves the same page as one file. `static/` holds the browser's code, from `app.js` on.
"""

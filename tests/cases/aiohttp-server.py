"""A server whose memory is in `app["engine"].cache`. That name must work, with or without a keep-alive client."""
import sys, numpy
from aiohttp import web
class Engine:
    def __init__(self): self.cache = {i: numpy.ones(2**20) for i in range(8)}
async def get(request): return web.Response(text=str(len(request.app["engine"].cache)))
def make_app():
    app = web.Application(); app["engine"] = Engine(); app.add_routes([web.get("/", get)]); return app
web.run_app(make_app(), host="127.0.0.1", port=int(sys.argv[1]))

"""A FastAPI server that keeps every result. It has never heard of vramscope."""

import os
import uuid

import torch
from fastapi import FastAPI

DEVICE = os.environ["DEVICE"]
app = FastAPI()
app.state.results = {}
app.state.model = torch.nn.Linear(512, 512, device=DEVICE)


@app.get("/predict")
def predict():
    key = uuid.uuid4().hex
    with torch.no_grad():
        app.state.results[key] = app.state.model(torch.ones(int(os.environ["ROWS"]), 512, device=DEVICE))
    return {"key": key, "rows": len(app.state.results[key])}


@app.get("/sum/{key}")
def total(key: str):
    return app.state.results[key].double().sum().item()

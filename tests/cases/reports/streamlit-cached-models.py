"""st.cache_resource keeps every model that was ever picked, so `del model` frees nothing.

holder: load_model
keeps: load_model("chat") is load_model("chat") and settings() is chosen
cure: clear load_model
imports: streamlit
"""
# %%
import logging, streamlit as st, torch
logging.getLogger("streamlit").setLevel("ERROR")
@st.cache_resource(show_spinner=False)
def load_model(name): return torch.nn.Linear(8 if name == "tiny" else 4096, 4096, bias=False, device=DEVICE)
@st.cache_resource(show_spinner=False)
def settings(): return {"history": ["hello"]}
chosen = settings()
# %%
for name in ("chat", "code", "vision", "speech"):
    model = load_model(name)
    del model
# %% remedy
load_model.clear()

"""Each spaCy Doc in a list carries the transformer's output in an extension attribute, though only the text is wanted.

holder: docs
keeps: len(docs) == 32 and docs[3].text == "report number 3" and docs[3]._.source == "archive"
cure: drop "docs[*][('._.', 'trf_data', None, None)]"
imports: spacy
"""
# %%
import spacy, torch
from spacy.tokens import Doc
Doc.set_extension("trf_data", default=None); Doc.set_extension("source", default=None)
@spacy.Language.component("encode")
def encode(doc):
    doc._.trf_data, doc._.source = torch.ones(2**21, device=DEVICE), "archive"
    return doc
nlp = spacy.blank("en"); nlp.add_pipe("encode");
# %%
docs = list(nlp.pipe(f"report number {n}" for n in range(32)))
# %% remedy
for doc in docs: doc._.trf_data = None

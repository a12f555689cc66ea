"""Who mentions whom next, among 1,000 Twitter accounts during Roland-Garros 2017."""

import torch

from pyg_st_ext.data import twitter_tennis
from pyg_st_ext.links import EvolveGCNLinks, GCLSTMLinks, is_edge, labelled_pairs, link_scores

WINDOW, FIRST_TEST_STEP = 4, 96

torch.manual_seed(0)
graphs = twitter_tennis()
test = {step: labelled_pairs(graphs[step], negatives=20) for step in range(FIRST_TEST_STEP, len(graphs))}
labels = torch.cat([labels for _, labels in test.values()])

repeated = [is_edge(graphs[step - 1], pairs) for step, (pairs, _) in test.items()]
scores = {"same edges as last time": link_scores(torch.cat(repeated), labels)}

for name, model in {"GC-LSTM": GCLSTMLinks(graphs.num_nodes), "EvolveGCN": EvolveGCNLinks()}.items():
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    for _ in range(3):
        for step in (WINDOW + torch.randperm(FIRST_TEST_STEP - WINDOW)).tolist():
            optimizer.zero_grad()
            model.loss(graphs[step - WINDOW : step], graphs[step]).backward()
            optimizer.step()
    with torch.no_grad():
        logits = [model.eval()(graphs[step - WINDOW : step], pairs) for step, (pairs, _) in test.items()]
    scores[name] = link_scores(torch.cat(logits), labels)

for name, score in scores.items():
    print(f"{name}: AUC {score['auc']:.3f}, average precision {score['ap']:.3f}")

package hub

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"

	"github.com/labstack/echo/v4"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandboxd/sandboxd/internal/protocol"
)

// checkPoller returns a poller's clean tags, or what is wrong with them or its id.
func checkPoller(id string, tags []string) ([]string, error) {
	if !validName(id) {
		return nil, refuse(http.StatusBadRequest, "a poller's id must be 1 to 64 letters, digits, '_' or '-'")
	}
	clean, err := protocol.CleanTags(tags)
	if err != nil {
		return nil, badRequest(err)
	}
	return clean, nil
}

func (h *Hub) announce(c echo.Context) error {
	known := protocol.KnownPoller{ID: c.Param("id"), SeenAt: now()}
	err := readJSON(c, &known.Poller, maxCallBytes, false)
	if err != nil {
		return err
	}
	if known.Tags, err = checkPoller(known.ID, known.Tags); err != nil {
		return err
	}
	data, err := json.Marshal(known)
	if err == nil {
		_, err = h.js.Publish(c.Request().Context(), pollerPrefix+known.ID, data)
	}
	return noContent(c, err)
}

func (h *Hub) listPollers(c echo.Context) error {
	// One that announces itself during the scan comes up twice.
	byID := map[string]protocol.KnownPoller{}
	err := scan(c.Request().Context(), h.pollers, pollerPrefix+"*", 1, func(msg *jetstream.RawStreamMsg) (bool, error) {
		var known protocol.KnownPoller
		err := json.Unmarshal(msg.Data, &known)
		byID[known.ID] = known
		return true, err
	})
	if err != nil {
		return fmt.Errorf("list pollers: %w", err)
	}
	list := protocol.PollerList{Pollers: []protocol.KnownPoller{}}
	for _, id := range slices.Sorted(maps.Keys(byID)) {
		list.Pollers = append(list.Pollers, byID[id])
	}
	return c.JSON(http.StatusOK, list)
}
